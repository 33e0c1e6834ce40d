//! A data set's samples: where they come from, and which are wanted.

mod row;
mod sources;
mod time;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};

use super::Problem;
use super::artifacts::{Folder, write};
pub use row::{Media, Sample, Task, number};
use sources::Source;
#[cfg(any(test, fuzzing))]
pub use {row::split, sources::manifest_rows};

pub const PUBLIC: &str = "Hothan/Omni-DuplexEval";

#[derive(Clone, clap::Args)]
pub struct Selection {
    /// Only this split
    #[arg(long, alias = "duplex-eval-split", default_value = "all")]
    split: String,
    /// Only real-time description, or only proactive reminders
    #[arg(long, alias = "duplex-eval-family", default_value = "all", value_parser = ["all", "rtd", "pr"])]
    family: String,
    /// Only the samples with these ids
    #[arg(long, alias = "duplex-eval-ids", num_args = 1..)]
    ids: Vec<String>,
    /// Only the first N of those; 0 is all
    #[arg(long, alias = "num-prompts", value_name = "N")]
    pub limit: Option<usize>,
    /// What relative media paths start from [default: the data set's folder]
    #[arg(long, alias = "duplex-eval-media-root", value_name = "FOLDER")]
    media_root: Option<PathBuf>,
}

pub struct DataSet {
    pub name: String,
    pub samples: Vec<Sample>,
    /// The rows that were wanted, as far as can be told, and could not be read.
    pub bad_rows: Vec<Problem>,
    sources: Vec<Source>,
    /// Each sample's source and row.
    places: Vec<(usize, usize)>,
}

impl DataSet {
    /// With a seed, the samples are shuffled before they are cut to the limit. Nothing is written.
    pub fn select(name: &str, selection: &Selection, shuffle: Option<u64>) -> Result<Self> {
        let wanted_split = Some(selection.split.as_str()).filter(|split| !split.eq_ignore_ascii_case("all"));
        let sources = sources::find(name, wanted_split).with_context(|| format!("cannot open the data set {name}"))?;
        let (mut splits, mut names, mut chosen, mut bad_rows) =
            (BTreeSet::new(), BTreeSet::new(), Vec::new(), Vec::new());
        for (index, source) in sources.iter().enumerate() {
            let rows = match source.rows() {
                Err(error) if sources.len() > 1 => {
                    bad_rows.push(Problem::report(source.path.display().to_string(), &error));
                    continue;
                }
                rows => rows.with_context(|| format!("cannot read {}", source.path.display()))?,
            };
            for (place, row) in rows.into_iter().enumerate() {
                let (id, split) = row.as_ref().map_or((None, None), |row| (row::id(row), row::split(row)));
                let split = split.or(source.split.clone()).unwrap_or(selection.split.clone());
                splits.extend(row.is_ok().then(|| split.clone()));
                let is_named = selection.ids.is_empty() || id.as_ref().is_some_and(|id| selection.ids.contains(id));
                if !is_named || wanted_split.is_some_and(|wanted| !wanted.eq_ignore_ascii_case(&split)) {
                    continue;
                }
                let root = selection.media_root.as_ref().unwrap_or(&source.root);
                // Some file systems ignore case.
                let is_new = |sample: Sample| match names.insert(sample.name().to_lowercase()) {
                    true => Ok(sample),
                    false => Err(anyhow!("an earlier row has the same split and id")),
                };
                match row.and_then(|row| Sample::read(&row, &split, root)).and_then(is_new) {
                    Ok(sample) if !["all", sample.family()].contains(&selection.family.as_str()) => {}
                    Ok(sample) => chosen.push((sample, (index, place))),
                    Err(error) => {
                        let id = id.map(|id| format!(" (id {id:.60})")).unwrap_or_default();
                        bad_rows
                            .push(Problem::report(format!("{}, row {}{id}", source.path.display(), place + 1), &error));
                    }
                }
            }
        }
        let has_split = wanted_split.is_none_or(|wanted| splits.iter().any(|split| split.eq_ignore_ascii_case(wanted)));
        ensure!(has_split, "the data set has no split {:?}; it has {splits:?}", selection.split);
        ensure!(!chosen.is_empty() || bad_rows.is_empty(), "none of the selected rows of {name} could be read");
        ensure!(!chosen.is_empty(), "no sample of {name} is left once the split, family and ids are applied");
        for id in selection.ids.iter().filter(|id| chosen.iter().all(|(sample, _)| sample.id != **id)) {
            tracing::warn!("no selected sample has the id {id:?}");
        }
        shuffle.into_iter().for_each(|seed| fastrand::Rng::with_seed(seed).shuffle(&mut chosen));
        chosen.truncate(selection.limit.filter(|limit| *limit > 0).unwrap_or(usize::MAX));
        let (samples, places) = chosen.into_iter().unzip();
        Ok(Self { name: name.into(), samples, bad_rows, sources, places })
    }

    /// Turns embedded media into files under the response root.
    pub fn extract(&mut self, response_root: &Path) -> Result<()> {
        for (index, source) in self.sources.iter().enumerate() {
            let is_embedded = |media: &Option<Media>| matches!(media, Some(Media::Embedded { .. }));
            let own = self.samples.iter_mut().zip(&self.places).filter(|(sample, (own, _))| {
                *own == index && (is_embedded(&sample.video) || is_embedded(&sample.question_audio))
            });
            let mut left: BTreeMap<usize, &mut Sample> = own.map(|(sample, (_, row))| (*row, sample)).collect();
            let mut places = 0..;
            let save = |row: &_| {
                if let Some(sample) = places.next().and_then(|place| left.remove(&place)) {
                    let folder = Folder::new(response_root, &sample.name());
                    for (media, ending) in [(&mut sample.video, ""), (&mut sample.question_audio, "_question")] {
                        let Some(Media::Embedded { column, extension }) = media else { continue };
                        let path = folder.media(&format!("{ending}.{extension}"));
                        let Some(bytes) = sources::embedded(row, column) else { continue };
                        match if std::fs::read(&path).is_ok_and(|old| old == bytes) {
                            Ok(())
                        } else {
                            write(&path, bytes)
                        } {
                            Ok(()) => *media = Some(Media::File(path)),
                            Err(error) => tracing::warn!("{error:#}"),
                        }
                    }
                }
                Ok(!left.is_empty())
            };
            if source.is_parquet() {
                source
                    .visit(save)
                    .with_context(|| format!("cannot take the media out of {}", source.path.display()))?;
            }
        }
        Ok(())
    }
}

/// The file of a sample's video or question.
pub fn file<'a>(media: &'a Option<Media>, what: &str) -> Result<&'a Path> {
    match media {
        Some(Media::File(path)) if path.is_file() => Ok(path),
        Some(Media::File(path)) => Err(anyhow!("its {what} {} is not a file", path.display())),
        Some(Media::Embedded { .. }) => Err(anyhow!("its {what} could not be taken out of the data set")),
        Some(Media::Unreadable { column }) => Err(anyhow!("its {column} is neither a path nor a file's bytes")),
        None => Err(anyhow!("the row has no {what}")),
    }
}
