//! The files that a data set's rows come from.

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::{Field, Row};
use serde_json::{Value, json};

use crate::models::hub::Checkpoint;
use crate::text::read_text;

/// A longer binary cell is not taken for text.
const MAX_TEXT_BYTES: usize = 64 << 10;

pub struct Source {
    pub path: PathBuf,
    /// For rows that name none.
    pub split: Option<String>,
    /// What relative paths start from, unless the user says otherwise.
    pub root: PathBuf,
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case(extension))
}

/// From a name such as `RTD_OCR-00000-of-00001.parquet`.
fn split_of(path: &Path) -> Option<String> {
    let stem = path.file_stem()?.to_str().filter(|_| has_extension(path, "parquet"))?;
    Some(stem.rsplit_once("-of-").and_then(|(start, _)| start.rsplit_once('-')).map_or(stem, |(split, _)| split).into())
}

/// If some files are named after `split`, the others are not even downloaded.
pub fn find(dataset: &str, split: Option<&str>) -> Result<Vec<Source>> {
    let path = Path::new(dataset);
    if path.is_file() {
        return Ok(vec![Source { path: path.into(), split: split_of(path), root: path.with_file_name("") }]);
    }
    let is_file_name = ["parquet", "json", "jsonl"].iter().any(|extension| has_extension(path, extension));
    ensure!(!is_file_name || path.is_dir(), "there is no file {dataset}");
    let repository = Checkpoint::open_data_set(dataset)?;
    let mut files = repository.list("data")?;
    files.retain(|file| has_extension(Path::new(file), "parquet"));
    ensure!(!files.is_empty(), "it has no data/*.parquet");
    let is_wanted = |file: &String| {
        split_of(Path::new(file)).zip(split).is_some_and(|(own, split)| own.eq_ignore_ascii_case(split))
    };
    if files.iter().any(is_wanted) {
        files.retain(is_wanted);
    }
    let source = |file: &String| {
        let path = repository.file(file)?;
        Ok(Source { split: split_of(Path::new(file)), root: path.ancestors().nth(2).unwrap_or(&path).into(), path })
    };
    files.iter().map(source).collect()
}

impl Source {
    pub fn is_parquet(&self) -> bool {
        has_extension(&self.path, "parquet")
    }

    /// A line that is not JSON is an error in its place. Embedded media are left in the file.
    pub fn rows(&self) -> Result<Vec<Result<Value>>> {
        if self.is_parquet() {
            let mut rows = Vec::new();
            self.visit(|row| {
                rows.push(Ok(outline(row)));
                Ok(true)
            })?;
            return Ok(rows);
        }
        manifest_rows(&read_text(&self.path)?, has_extension(&self.path, "jsonl"))
    }

    /// Goes through a Parquet file's rows, with one page of each column in memory, for as long as `visit` says true.
    pub fn visit(&self, mut visit: impl FnMut(&Row) -> Result<bool>) -> Result<()> {
        let read = || {
            let reader = SerializedFileReader::new(File::open(&self.path)?)?;
            for row in reader.get_row_iter(None)?.with_batch_size(1) {
                if !visit(&row?)? {
                    break;
                }
            }
            Ok(())
        };
        // The reader panics on some kinds of column.
        catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| Err(anyhow!("it has a column that cannot be read")))
    }
}

/// Of a JSON file, or one with a row on each line.
pub fn manifest_rows(text: &str, is_lines: bool) -> Result<Vec<Result<Value>>> {
    if is_lines {
        let lines = text.lines().filter(|line| !line.trim().is_empty());
        return Ok(lines.map(|line| serde_json::from_str(line).context("the row is not JSON")).collect());
    }
    let mut manifest: Value = serde_json::from_str(text).context("it is not JSON")?;
    let key = ["data", "samples"].into_iter().find(|key| manifest[key].is_array());
    match if let Some(key) = key { manifest[key].take() } else { manifest } {
        Value::Array(rows) => Ok(rows.into_iter().map(Ok).collect()),
        row @ Value::Object(_) => Ok(vec![Ok(row)]),
        _ => bail!("it holds neither a list of rows nor a row"),
    }
}

fn outline(row: &Row) -> Value {
    Value::Object(row.get_column_iter().map(|(name, field)| (name.clone(), cell(field))).collect())
}

/// A file's bytes become `{"bytes": true}`.
fn cell(field: &Field) -> Value {
    match field {
        // Some writers do not mark their strings as text.
        Field::Bytes(bytes) => match (bytes.len() <= MAX_TEXT_BYTES).then(|| bytes.as_utf8()) {
            Some(Ok(text)) if !text.contains('\0') => text.into(),
            _ => json!({"bytes": true}),
        },
        Field::Group(inner) => outline(inner),
        Field::ListInternal(list) => list.elements().iter().map(cell).collect(),
        // As JSON these would be null, as is the NaN that marks a data frame's gap.
        Field::Float(number) if number.is_infinite() => number.to_string().into(),
        Field::Double(number) if number.is_infinite() => number.to_string().into(),
        other => other.to_json_value(),
    }
}

/// The bytes in a binary column, or in a struct's `bytes`.
pub fn embedded<'a>(row: &'a Row, column: &str) -> Option<&'a [u8]> {
    match row.get_column_iter().find(|(name, _)| *name == column)?.1 {
        Field::Bytes(bytes) => Some(bytes.data()),
        Field::Group(media) => embedded(media, "bytes"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_binary_cell_is_a_file_unless_it_holds_text() {
        let (file, bytes) = (b"RIFF\0\0\0\0WAVE", |bytes: &[u8]| Field::Bytes(bytes.to_vec().into()));
        let row = Row::new(vec![
            ("plain".into(), bytes(file)),
            ("struct".into(), Field::Group(Row::new(vec![("bytes".into(), bytes(file))]))),
            ("text".into(), bytes(b"clip.mp4")),
            ("gap".into(), Field::Double(f64::NAN)),
            ("endless".into(), Field::Double(f64::INFINITY)),
        ]);
        let left = json!({"bytes": true});
        let expected =
            json!({"plain": left, "struct": {"bytes": left}, "text": "clip.mp4", "gap": null, "endless": "inf"});
        assert_eq!(outline(&row), expected);
        assert_eq!(
            ["plain", "struct", "gap"].map(|column| embedded(&row, column)),
            [Some(&file[..]), Some(file), None]
        );
    }
}
