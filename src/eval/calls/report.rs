//! The results, as text and as JSON.

use std::fmt;

use serde::Serialize;
use serde_json::{Value, json};

use super::scenario::Wanted;
use super::score::{Argument, Mark, Score};
use super::transcript::Entry;

/// Raised when a field of the JSON is removed or changes its meaning.
const FORMAT_VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Outcome {
    pub file: String,
    pub number: usize,
    pub about: String,
    pub passed: bool,
    /// What cut the call short.
    pub error: Option<String>,
    pub seconds: f64,
    pub wanted: Vec<Wanted>,
    #[serde(flatten)]
    pub score: Score,
    pub transcript: Vec<Entry>,
}

/// Each counts calls, apart from `invented_values`.
#[derive(Serialize)]
pub struct Totals {
    pub calls: usize,
    pub passed: usize,
    pub errors: usize,
    pub with_invented: usize,
    pub with_misheard: usize,
    pub invented_values: usize,
}

pub struct Report {
    /// How the calls were made.
    pub setup: Value,
    /// Each file's name and description.
    pub files: Vec<(String, String)>,
    pub planned: usize,
    pub outcomes: Vec<Outcome>,
}

impl Report {
    pub fn totals(&self) -> Totals {
        self.totals_of(None)
    }

    fn totals_of(&self, file: Option<&str>) -> Totals {
        let outcomes = || self.outcomes.iter().filter(|outcome| file.is_none_or(|file| file == outcome.file));
        let with = |has: fn(&Mark) -> bool| outcomes().filter(|outcome| outcome.score.marks.iter().any(has)).count();
        Totals {
            calls: outcomes().count(),
            passed: outcomes().filter(|outcome| outcome.passed).count(),
            errors: outcomes().filter(|outcome| outcome.error.is_some()).count(),
            with_invented: with(|mark| !mark.invented.is_empty()),
            with_misheard: with(|mark| !mark.misheard.is_empty()),
            invented_values: outcomes().flat_map(|outcome| &outcome.score.marks).map(|mark| mark.invented.len()).sum(),
        }
    }

    pub fn json(&self) -> Value {
        let file = |(name, about): &(String, String)| json!({"file": name, "about": about, "totals": self.totals_of(Some(name))});
        json!({
            "format_version": FORMAT_VERSION,
            "setup": self.setup,
            "is_complete": self.outcomes.len() == self.planned,
            "totals": self.totals(),
            "files": Vec::from_iter(self.files.iter().map(file)),
            "calls": self.outcomes,
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        for (name, _) in self.files.iter().filter(|_| self.files.len() > 1) {
            writeln!(formatter, "{name}: {}", self.totals_of(Some(name)))?;
        }
        write!(formatter, "In all: {}", self.totals())
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { calls, passed, errors, with_invented, with_misheard, .. } = self;
        write!(formatter, "{passed} of {calls} passed, {with_invented} with an invented value, ")?;
        write!(formatter, "{with_misheard} with a misheard value, {errors} cut short")
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        writeln!(formatter, "{}, call {}: {}", self.file, self.number, if self.passed { "passed" } else { "FAILED" })?;
        // A server's text must not steer the terminal.
        let mut row =
            |label: &str, text: &str| writeln!(formatter, "  {label:<9}{}", text.replace(char::is_control, " "));
        let mut marks = self.score.marks.iter();
        for entry in &self.transcript {
            match entry {
                Entry::Said { text } => row("said", text)?,
                Entry::Heard { text } => row("heard", text)?,
                Entry::Replied { text } => row("replied", text)?,
                Entry::Called(call) => {
                    row("called", &format!("{} {} -> {}", call.name, call.arguments, call.result))?;
                    marks.next().map_or(Ok(()), |mark| row("", &mark.to_string()))?;
                }
            }
        }
        for wanted in &self.score.missing {
            row("missing", &format!("{} {}", wanted.name, json!(wanted.arguments)))?;
        }
        self.error.iter().try_for_each(|error| row("error", error))
    }
}

impl fmt::Display for Mark {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(json!(self.verdict).as_str().unwrap_or_default())?;
        if !self.wrong.is_empty() {
            write!(formatter, "; differs in {}", self.wrong.join(", "))?;
        }
        for (fault, arguments) in [("misheard", &self.misheard), ("INVENTED", &self.invented)] {
            for Argument { parameter, value } in arguments {
                write!(formatter, "; {fault} {parameter} {value}")?;
            }
        }
        Ok(())
    }
}
