//! `antiphon doctor`: what this machine has, whether its arithmetic is right, and how fast it is.

mod checks;
mod timings;

use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::compute::{Card, Cpu, Gpu, Instrument, Peaks};
use crate::config::Config;
use crate::engine::Machine;
use crate::models::architecture::precision;
use crate::models::trial::Size;
use checks::Findings;

pub fn run(config: &Config, timed: Option<Size>, timings_file: Option<&Path>) -> Result<()> {
    let hardware = describe_hardware();
    println!("Antiphon {}", env!("CARGO_PKG_VERSION"));
    let machine = Machine::choose(config)?;
    println!("{}", hardware.join("\n"));
    let mut findings = Findings::default();
    let timings = match machine {
        Machine::Cpu(mut devices) => {
            let cpu = devices.device(0);
            findings.begin(&format!("the CPU with {}", cpu.instructions()));
            findings.operations(cpu)?;
            finish(cpu, findings, config, timed)
        }
        Machine::Cuda(mut devices) => {
            let cuda = devices.device(0);
            findings.begin(&format!("cuda:{}", cuda.gpu().card.ordinal));
            findings.wrappers(cuda)?;
            cuda.allocate_exactly(true);
            findings.tiles(cuda)?;
            findings.operations(cuda)?;
            cuda.allocate_exactly(false);
            finish(cuda, findings, config, timed)
        }
    }?;
    let Some((file, timings)) = timings_file.zip(timings) else { return Ok(()) };
    std::fs::write(file, serde_json::to_string_pretty(&timings)? + "\n")
        .with_context(|| format!("cannot write {}", file.display()))
}

fn finish<B: Instrument + Peaks>(
    device: &mut B,
    mut findings: Findings,
    config: &Config,
    timed: Option<Size>,
) -> Result<Option<timings::Timings>> {
    findings.models(device)?;
    ensure!(findings.failed.is_empty(), "these gave wrong results: {}", findings.failed.join("; "));
    println!("All checks passed.");
    timed.map(|size| timings::run(device, size, precision(&config.compute))).transpose()
}

fn describe_hardware() -> Vec<String> {
    let listing = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let name =
        listing.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':')).map(|(_, name)| name.trim());
    let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get());
    let (name, instructions) = (name.unwrap_or(std::env::consts::ARCH), Cpu::supported().join(", "));
    let mut lines = vec![format!("CPU     {name}, {cores} cores; can run {instructions}")];
    let count = Card::count().inspect_err(|cause| lines.push(format!("GPU     none: {cause}"))).unwrap_or(0);
    for ordinal in 0..count {
        lines.push(match Gpu::open(ordinal).and_then(|gpu| Ok((gpu.memory()?, gpu))) {
            Ok(((free, total), Gpu { card: Card { name, capability, processors, .. }, .. })) => {
                let [free, total] = [free, total].map(|bytes| bytes as f64 / f64::from(1 << 30));
                format!(
                    "cuda:{ordinal}  {name}, sm_{capability}, {processors} multiprocessors, {free:.1} of {total:.1} GiB free"
                )
            }
            Err(cause) => format!("cuda:{ordinal}  not usable: {cause}"),
        });
    }
    lines
}
