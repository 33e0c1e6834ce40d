//! One row of a data set, under any of the names that its fields go by.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::time::seconds;
use crate::media::Clip;
use crate::text::hex;

const REMINDERS: [[&str; 2]; 2] = [["reminder1", "reminder_1"], ["reminder2", "reminder_2"]];

#[derive(Clone, Debug)]
pub struct Sample {
    pub id: String,
    pub split: String,
    /// `None` for real-time description.
    pub task: Option<Task>,
    pub question_text: String,
    pub question_audio: Option<Media>,
    pub video: Option<Media>,
    /// For a correction, the first is the right statement.
    pub answers: Vec<String>,
    pub reminders: Vec<f64>,
    pub duration: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Task {
    Correction,
    ProactiveReminder,
    PostEventReminder,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Media {
    File(PathBuf),
    /// Still in this column of its Parquet row.
    Embedded {
        column: &'static str,
        extension: String,
    },
    /// This is an error only where the file is needed.
    Unreadable {
        column: &'static str,
    },
}

fn field<'a>(row: &'a Value, names: &[&'static str]) -> Option<(&'static str, &'a Value)> {
    names.iter().map(|name| (*name, &row[name])).find(|(_, value)| !value.is_null())
}

fn is_blank(value: &Value) -> bool {
    match value {
        Value::String(text) => text.trim().is_empty(),
        Value::Array(list) => list.is_empty(),
        Value::Object(fields) => fields.values().all(is_blank),
        other => other.is_null(),
    }
}

fn filled<'a>(row: &'a Value, names: &[&'static str]) -> Option<(&'static str, &'a Value)> {
    names.iter().map(|name| (*name, &row[name])).find(|(_, value)| !is_blank(value))
}

fn text(row: &Value, names: &[&'static str]) -> Option<String> {
    // A data frame with a gap in a column of whole numbers writes them all with a point.
    let written = |value: &Value| value.to_string().trim_end_matches(".0").into();
    field(row, names).map(|(_, value)| value.as_str().map_or_else(|| written(value), String::from))
}

/// Text for the judge.
fn prose(row: &Value, names: &[&'static str]) -> Result<Option<String>> {
    match field(row, names) {
        Some((name, value)) if value["bytes"] == true => bail!("its {name} is binary, and not UTF-8 text"),
        _ => Ok(text(row, names)),
    }
}

fn media(row: &Value, names: &[&'static str], root: &Path, usual_extension: &str) -> Option<Media> {
    let (column, value) = filled(row, names)?;
    let path = value.as_str().or(value["path"].as_str());
    if is_blank(&value["bytes"]) {
        return Some(path.map_or(Media::Unreadable { column }, |path| Media::File(root.join(path))));
    }
    let extension = path.and_then(|path| Path::new(path).extension()?.to_str());
    let extension = extension.filter(|own| own.len() <= 8 && own.bytes().all(|byte| byte.is_ascii_alphanumeric()));
    Some(Media::Embedded { column, extension: extension.unwrap_or(usual_extension).into() })
}

/// In seconds. `None` only for a blank cell.
fn time(row: &Value, names: &[&'static str], longest: f64) -> Result<Option<f64>> {
    let Some((name, cell)) = filled(row, names) else { return Ok(None) };
    let value = filled(cell, &["start", "time"]).map_or(cell, |(_, time)| time);
    let Some(time) = value.as_f64().filter(|time| *time >= 0.0).or_else(|| seconds(value.as_str()?)) else {
        bail!("its {name} {:.60} is not one time, such as 1.5, \"1.5s\" or \"0:20\"", cell.to_string());
    };
    ensure!(time <= longest, "its {name} is at {time} s, and a clip may last {longest} s");
    Ok(Some(time))
}

/// A sample with fewer times is easier to pass, so none may be lost if it is scored by them.
fn reminders(row: &Value, task: Option<Task>) -> Result<Vec<f64>> {
    let times = REMINDERS.iter().filter_map(|names| time(row, names, Clip::LONGEST).transpose());
    if matches!(task, None | Some(Task::Correction)) {
        return Ok(times.flatten().collect());
    }
    for (name, cell) in row.as_object().into_iter().flatten() {
        let stem = name.trim_end_matches(|letter: char| letter.is_ascii_digit() || "_- ".contains(letter));
        let is_reminder = ["reminder", "reminders"].iter().any(|own| own.eq_ignore_ascii_case(stem));
        let is_lost = is_reminder && !REMINDERS.as_flattened().contains(&name.as_str()) && !is_blank(cell);
        ensure!(!is_lost, "its {name:.60} would not be scored; times go in reminder1 and reminder2");
    }
    times.collect()
}

pub fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok()).filter(|number| number.is_finite())
}

pub fn id(row: &Value) -> Option<String> {
    text(row, &["id", "sample_id", "uid", "name"])
}

pub fn split(row: &Value) -> Option<String> {
    text(row, &["split", "subset", "config"])
}

impl Sample {
    pub fn read(row: &Value, split: &str, media_root: &Path) -> Result<Self> {
        ensure!(row.is_object(), "the row is not an object");
        let id = id(row).context("the row has no id")?;
        for (name, part) in [("id", id.as_str()), ("split", split)] {
            let is_plain = !part.is_empty() && !part.starts_with('.') && !part.contains(['/', '\\', ':']);
            let is_name = is_plain && part.len() <= 200 && !part.contains(char::is_control);
            ensure!(is_name, "its {name} {part:.60?} cannot be the name of a file in the output folder");
        }
        ensure!(!id.ends_with(".meta") && !id.ends_with("_summary"), "its id would be taken for another kind of file");
        let task = task(row, split)?;
        // A correction's second answer is not its truth, even if there is no first.
        let second = prose(row, &["answer2"])?.filter(|_| task != Some(Task::Correction));
        let mut answers =
            Vec::from_iter(prose(row, &["answer1", "answer", "ground_answer"])?.into_iter().chain(second));
        answers.retain(|answer| !answer.trim().is_empty());
        answers.dedup();
        Ok(Self {
            task,
            question_text: prose(row, &["question_text", "question", "instruction"])?.unwrap_or_default(),
            question_audio: media(row, &["question_audio", "audio", "question_wav"], media_root, "wav"),
            video: media(row, &["video", "video_path", "video_file"], media_root, "mp4"),
            answers,
            reminders: reminders(row, task)?,
            duration: time(row, &["video_duration", "duration"], f64::MAX)?.filter(|duration| *duration > 0.0),
            split: split.into(),
            id,
        })
    }

    pub fn name(&self) -> String {
        format!("{}/{}", self.split, self.id)
    }

    /// Tells it from a sample of the same name in another data set, without reading its media.
    pub fn fingerprint(&self) -> String {
        let size = |media: &Option<Media>| {
            if let Some(Media::File(path)) = media { path.metadata().ok().map(|own| own.len()) } else { None }
        };
        hex(&Sha256::digest(
            serde_json::json!([self.question_text, size(&self.video), size(&self.question_audio)]).to_string(),
        )[..8])
    }

    pub fn family(&self) -> &'static str {
        if self.task.is_some() { "pr" } else { "rtd" }
    }
}

fn task(row: &Value, split: &str) -> Result<Option<Task>> {
    let plain = |names| text(row, names).map(|text| text.trim().to_lowercase().replace(['-', ' '], "_"));
    let (split, named) = (split.to_lowercase(), plain(&["task_type", "task", "type"]).filter(|name| !name.is_empty()));
    let by_split = ["rtd", "pr"].into_iter().find(|family| split.starts_with(family));
    let by_task = named.as_ref().map(|name| if name.starts_with("rtd") { "rtd" } else { "pr" });
    match plain(&["family"]).as_deref().or(by_split).or(by_task) {
        Some("rtd") => return Ok(None),
        Some("pr") => {}
        Some(other) => bail!("its family {other:.60?} is neither rtd nor pr"),
        None => bail!("it names no family or task type, and its split starts with neither RTD nor PR"),
    }
    Ok(Some(match named.as_deref().map(|name| name.strip_prefix("pr_").unwrap_or(name)) {
        Some("correction") => Task::Correction,
        Some("event_reminder" | "proactive_reminder") => Task::ProactiveReminder,
        Some("post_event_reminder") => Task::PostEventReminder,
        Some(other) => {
            bail!("its task type {other:.60?} is none of correction, event_reminder and post_event_reminder")
        }
        None if split.contains("correction") => Task::Correction,
        None if split.contains("post_event") => Task::PostEventReminder,
        None if split.starts_with("pr") => Task::ProactiveReminder,
        None => bail!("it names no task type, and its split implies none"),
    }))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(row: Value, split: &str) -> Result<Sample> {
        Sample::read(&row, split, Path::new("root"))
    }

    #[test]
    fn fields_go_by_their_aliases_and_the_first_that_is_not_null_wins() {
        let row = json!({
            "id": null, "uid": 7.0, "instruction": "Watch.", "audio": {"bytes": true, "path": "../q.flac"},
            "video_path": "v.mp4", "answer": "A", "answer2": "A", "reminder_1": {"time": "2.5"}, "reminder2": " ",
            "duration": 0,
        });
        let sample = read(row, "pr_Post_Event_reminder").unwrap();
        assert_eq!((sample.id.as_str(), sample.task, sample.duration), ("7", Some(Task::PostEventReminder), None));
        assert_eq!((sample.reminders, sample.answers), (vec![2.5], vec!["A".to_owned()]));
        assert_eq!(sample.video, Some(Media::File("root/v.mp4".into())));
        assert_eq!(sample.question_audio, Some(Media::Embedded { column: "audio", extension: "flac".into() }));
    }

    #[test]
    fn times_are_read_as_people_write_them() {
        let row = json!({
            "id": 1, "reminder1": "", "reminder_1": "1.5s", "reminder2": {"start": "0:20", "end": 22},
            "reminder3": null, "reminder_type": "sound", "duration": "1:00",
        });
        let sample = read(row, "PR_event_reminder").unwrap();
        assert_eq!((sample.reminders, sample.duration), (vec![1.5, 20.0], Some(60.0)));
    }

    #[test]
    fn a_cell_that_cannot_be_read_is_refused_by_name() {
        let times = json!(["1,5", "soon", "inf", -1, 5e9, true, [1, 5], {"end": 3}, {"start": "x"}, {"bytes": true}]);
        let others = [
            ("reminder3", json!(4)),
            ("Reminders", json!([4])),
            ("duration", json!("long")),
            ("question", json!({"bytes": true})),
            ("answer2", json!({"bytes": true})),
        ];
        for (name, cell) in times.as_array().unwrap().iter().map(|time| ("reminder2", time.clone())).chain(others) {
            let error = read(json!({"id": 1, "reminder1": 2, name: cell}), "PR_event_reminder").unwrap_err();
            assert!(error.to_string().starts_with(&format!("its {name} ")), "{error}");
        }
    }

    #[test]
    fn a_cell_that_may_not_be_needed_does_not_cost_its_row() {
        let sample = read(json!({"id": 1, "reminder1": "none", "audio": [0.5]}), "PR_correction").unwrap();
        assert_eq!((sample.reminders, sample.question_audio), (vec![], Some(Media::Unreadable { column: "audio" })));
    }

    #[test]
    fn only_the_first_answer_is_the_truth_of_a_correction() {
        let answers =
            |first: Value, split| read(json!({"id": 1, "answer1": first, "answer2": "B"}), split).unwrap().answers;
        assert_eq!(answers("A".into(), "PR_correction"), ["A"]);
        assert!(answers(Value::Null, "PR_correction").is_empty());
        assert_eq!(answers(Value::Null, "RTD"), ["B"]);
    }

    #[test]
    fn the_task_comes_from_the_row_and_else_from_the_split() {
        for (mut row, split, task) in [
            (json!({}), "RTD_OCR", None),
            (json!({"type": "RTD counting"}), "mine", None),
            (json!({}), "PR_correction", Some(Task::Correction)),
            (json!({}), "PR_event_reminder", Some(Task::ProactiveReminder)),
            (json!({"task": "PR-Post Event-reminder"}), "mine", Some(Task::PostEventReminder)),
            (json!({"family": "PR", "task": "correction"}), "RTD_OCR", Some(Task::Correction)),
        ] {
            row["id"] = 1.into();
            assert_eq!(read(row, split).unwrap().task, task, "{split}");
        }
        assert!(read(json!({"id": 1}), "mine").is_err() && read(json!({"id": 1, "task": "dance"}), "PR").is_err());
    }

    #[test]
    fn a_name_that_could_leave_its_folder_or_meet_another_is_refused() {
        for name in ["", ".", "..", "../x", "a/b", "a\\b", "/etc", "C:x", "a\0", ".media"] {
            assert!(
                read(json!({"id": name}), "RTD").is_err() && read(json!({"id": 1, "family": "rtd"}), name).is_err()
            );
        }
        assert!(["x.meta", "x_summary"].iter().all(|id| read(json!({"id": id}), "RTD").is_err()));
    }
}
