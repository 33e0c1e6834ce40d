//! `antiphon eval calls`

use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, stream};
use serde_json::json;

use crate::cli::voices::{VOICES, narrator};
use crate::client::{Line, Server};
use crate::eval::calls::{Case, Mode, Report, Scenario, Settings};
use crate::eval::write_json;

#[derive(clap::Args)]
pub struct Args {
    /// Scenarios, such as scenarios/bicycle-workshop.json
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// Play only these calls of each file, counted from 1
    #[arg(long, value_name = "NUMBERS", value_delimiter = ',')]
    calls: Vec<NonZeroUsize>,
    /// Send text and ask for text; loads no voice
    #[arg(long, conflicts_with_all = ["quick", "voices", "line", "detection", "seed"])]
    typed: bool,
    /// Send each line's speech at once, commit it, and ask for text
    #[arg(long, conflicts_with = "detection")]
    quick: bool,
    /// The callers' Piper voices, taken in turn
    #[arg(long, value_delimiter = ',', default_values = VOICES)]
    voices: Vec<String>,
    /// How audio travels, in both directions
    #[arg(long, value_enum, default_value = "pcm")]
    line: Line,
    /// The turn detection to ask for
    #[arg(long, default_value = "server_vad", value_parser = ["semantic_vad", "server_vad"])]
    detection: String,
    /// Chooses the callers' intonation
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Calls at once
    #[arg(long, alias = "callers", default_value = "1")]
    concurrency: NonZeroU16,
    /// How long each response may take
    #[arg(long, value_name = "SECONDS", default_value = "120")]
    timeout: NonZeroU32,
    /// The share of calls that must pass for an exit status of 0
    #[arg(long, value_name = "PERCENT", default_value_t = 100, value_parser = clap::value_parser!(u8).range(..=100))]
    min_passed: u8,
    /// Write the report as JSON, again after each call
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Added to the URL's query, for servers that have several
    #[arg(long)]
    model: Option<String>,
    #[command(flatten)]
    server: Server,
}

pub async fn run(args: Args) -> Result<()> {
    let load = |path: &PathBuf| Ok((path.display().to_string(), Scenario::load(path)?));
    let scenarios: Vec<_> = args.files.iter().map(load).collect::<Result<_>>()?;
    let (settings, mut cases) = (args.settings()?, args.cases(&scenarios)?);
    let mut report = Report {
        setup: args.describe(&settings),
        files: scenarios.iter().map(|(file, scenario)| (file.clone(), scenario.about.clone())).collect(),
        planned: cases.len(),
        outcomes: Vec::new(),
    };
    let save = |report: &Report| args.output.iter().try_for_each(|path| write_json(path, &report.json()));
    // A wrong address or folder should not take a whole run to show.
    settings.server.open().await?.hang_up().await;
    save(&report)?;
    if settings.mode != Mode::Typed {
        args.narrate(&mut cases)?;
    }

    let mut outcomes = stream::iter(&cases).map(|case| case.play(&settings)).buffered(args.concurrency.get().into());
    while let Some(outcome) = outcomes.next().await {
        println!("{outcome}");
        report.outcomes.push(outcome);
        save(&report)?;
    }
    println!("{report}");
    let (totals, floor) = (report.totals(), usize::from(args.min_passed));
    ensure!(totals.errors == 0, "not every call could be played to its end");
    ensure!(totals.with_invented == 0, "a function was called with an invented value");
    ensure!(totals.passed * 100 >= totals.calls * floor, "fewer than {floor}% of the calls passed");
    Ok(())
}

impl Args {
    fn settings(&self) -> Result<Settings> {
        let mut server = self.server.clone();
        if let Some(model) = &self.model {
            let url = url::Url::parse_with_params(&server.url, [("model", model)]);
            server.url = url.with_context(|| format!("{} is not a WebSocket URL", server.url))?.into();
        }
        let mode = match (self.typed, self.quick) {
            (true, _) => Mode::Typed,
            (_, true) => Mode::Quick,
            _ => Mode::RealTime,
        };
        let timeout = Duration::from_secs(self.timeout.get().into());
        Ok(Settings { server, mode, line: self.line, detection: self.detection.clone(), timeout })
    }

    fn describe(&self, Settings { server, mode, line, detection, .. }: &Settings) -> serde_json::Value {
        let speech = json!({"voices": self.voices, "seed": self.seed, "format": line.format()});
        json!({
            "url": server.public_url(),
            "model": self.model,
            "mode": mode,
            "detection": (*mode == Mode::RealTime).then_some(detection),
            "speech": (*mode != Mode::Typed).then_some(speech),
            "concurrency": self.concurrency,
        })
    }

    fn cases<'a>(&self, scenarios: &'a [(String, Scenario)]) -> Result<Vec<Case<'a>>> {
        let mut cases = Vec::new();
        for (file, scenario) in scenarios {
            let count = scenario.calls.len();
            for number in &self.calls {
                ensure!(number.get() <= count, "{file} has no call {number}; its last is {count}");
            }
            let is_chosen = |number: usize| self.calls.is_empty() || self.calls.iter().any(|own| own.get() == number);
            let chosen = (1..).zip(&scenario.calls).filter(|(number, _)| is_chosen(*number));
            cases.extend(chosen.map(|(number, script)| Case { file, number, scenario, script, speech: Vec::new() }));
        }
        Ok(cases)
    }

    /// All the speech is made first, so that making it takes no time from a server on the same machine.
    fn narrate(&self, cases: &mut [Case]) -> Result<()> {
        let mut narrate = narrator(&self.voices, self.seed)?;
        for Case { file, number, script, speech, .. } in cases {
            for text in &script.caller {
                let samples = narrate(text, (*number - 1) % self.voices.len())?.samples;
                ensure!(!samples.is_empty(), "{file}, call {number}: there is nothing to speak in {text:?}");
                speech.push(samples);
            }
        }
        Ok(())
    }
}
