//! `antiphon eval`

mod calls;

use std::num::NonZeroU16;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::client::Server;
use crate::eval::check::Guard;
use crate::eval::data::{DataSet, PUBLIC, Selection};
use crate::eval::replay::{Manner, Replay, Run};
use crate::eval::scoring::{Judge, Judging, Scoring};
use crate::eval::summary::Scores;
use crate::eval::{Problem, page, write_json};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Play scripted callers at any Realtime server, and check the functions that it calls
    Calls(Box<calls::Args>),
    /// Play a data set at a server of the duplex dialect, and store what it says
    Generate {
        #[command(flatten)]
        samples: Samples,
        #[command(flatten)]
        manner: Box<Manner>,
        /// Sessions at once
        #[arg(long, default_value = "1")]
        concurrency: NonZeroU16,
        #[command(flatten)]
        server: Server,
    },
    /// Have stored responses judged
    Evaluate {
        #[command(flatten)]
        samples: Samples,
        /// Where the scores go
        #[arg(long, value_name = "FOLDER")]
        score_root: PathBuf,
        /// Judge responses that were not made in real time
        #[arg(long)]
        allow_invalid_clock: bool,
        #[command(flatten)]
        judging: Judging,
    },
    /// Add up stored scores, and print JSON
    Summarize {
        #[arg(long, value_name = "FOLDER")]
        score_root: PathBuf,
    },
    /// Fail unless a run is complete, was made as a config says, and reaches its floors
    Check {
        /// Such as configs/eval-public.toml
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
        #[arg(long, value_name = "FOLDER")]
        response_root: PathBuf,
        #[arg(long, value_name = "FOLDER")]
        score_root: PathBuf,
    },
}

#[derive(clap::Args)]
pub struct Samples {
    /// A hub id, a folder with data/*.parquet, or a Parquet, JSON or JSONL file
    #[arg(long, default_value = PUBLIC)]
    dataset: String,
    #[command(flatten)]
    selection: Selection,
    /// Where the responses are kept
    #[arg(long, value_name = "FOLDER")]
    response_root: PathBuf,
    /// Do again what is stored already
    #[arg(long)]
    overwrite: bool,
}

impl Samples {
    fn load(&self) -> Result<DataSet> {
        let mut data = DataSet::select(&self.dataset, &self.selection, None)?;
        data.extract(&self.response_root)?;
        Ok(data)
    }
}

pub async fn run(command: Command) -> Result<()> {
    match command {
        Command::Calls(args) => calls::run(*args).await,
        Command::Generate { samples, manner, concurrency, server } => {
            let (replay, root) = (Replay::new(&server, &manner)?, &samples.response_root);
            let run = Run {
                root,
                concurrency: concurrency.get().into(),
                spacing: Duration::ZERO,
                overwrite: samples.overwrite,
            };
            let (data, report) = (samples.load()?, root.join("report.html"));
            let outcome = replay.run(&data, &run).await?;
            page::save(&report, &data, root, None)?;
            let (generated, reused, failed) = (outcome.generated, outcome.reused, outcome.problems.len());
            println!("{generated} generated, {reused} reused, {failed} failed. See {}.", report.display());
            all_went_well(&outcome.problems)
        }
        Command::Evaluate { samples, score_root, allow_invalid_clock, judging } => {
            let (judge, response_root, overwrite) =
                (Judge::new(&judging, "http://127.0.0.1:8000")?, &samples.response_root, samples.overwrite);
            ensure!(response_root.is_dir(), "there is no folder {}", response_root.display());
            ensure!(!holds(&score_root, response_root), "the response root cannot be in the score root");
            let scoring =
                Scoring { judge: &judge, response_root, score_root: &score_root, overwrite, allow_invalid_clock };
            let (data, report) = (samples.load()?, score_root.join("report.html"));
            let (summary, problems) = evaluate(&scoring, &judging, &data)?;
            page::save(&report, &data, response_root, Some(&score_root))?;
            println!("{} of {} scored. See {}.", summary["evaluated"], summary["total"], report.display());
            all_went_well(&problems)
        }
        Command::Summarize { score_root } => {
            println!("{:#}", Scores::read(&score_root)?.summary()?);
            Ok(())
        }
        Command::Check { config, response_root, score_root } => {
            let verdict = Guard::load(&config)?.check(&score_root, &response_root)?;
            write_json(&score_root.join("check_summary.json"), &verdict)?;
            for (kind, lines) in [("note", &verdict.gaps), ("fault", &verdict.faults)] {
                lines.iter().for_each(|line| println!("{kind}: {}", line.replace(char::is_control, " ")));
            }
            ensure!(verdict.faults.is_empty(), "the run does not pass {}", config.display());
            println!("The run passes {}.", config.display());
            Ok(())
        }
    }
}

fn holds(outer: &Path, inner: &Path) -> bool {
    outer.canonicalize().is_ok_and(|outer| inner.canonicalize().is_ok_and(|inner| inner.starts_with(outer)))
}

/// Scores the samples, and saves and gives the summary.
pub fn evaluate(scoring: &Scoring, judging: &Judging, data: &DataSet) -> Result<(Value, Vec<Problem>)> {
    let outcome = scoring.run(data, judging.eval_workers.get().into());
    let figures = Scores::read(scoring.score_root).and_then(|scores| scores.summary());
    let summary = figures.as_ref().map_or_else(|error| json!({"error": format!("{error:#}")}), Value::clone);
    let run = json!({
        "status": if outcome.evaluated == 0 { "failed" } else if outcome.problems.is_empty() && figures.is_ok() { "completed" } else { "partial" },
        "total": outcome.evaluated + outcome.problems.len(),
        "evaluated": outcome.evaluated,
        "skipped": outcome.skipped,
        "failed": outcome.problems.len() - outcome.skipped,
        "errors": outcome.problems,
        "judge_model": judging.setup.model,
        "score_root": scoring.score_root.display().to_string(),
    });
    let summary = crate::text::merged(summary, run);
    write_json(&scoring.score_root.join("evaluation_summary.json"), &summary)?;
    figures.map(|_| (summary, outcome.problems))
}

pub fn all_went_well(problems: &[Problem]) -> Result<()> {
    ensure!(problems.is_empty(), "{} failed, as named above; the other results are kept", problems.len());
    Ok(())
}
