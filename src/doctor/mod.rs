//! `antiphon doctor`: what this machine has, whether its arithmetic is right, and how fast it is.

mod checks;
mod timings;

use anyhow::{Result, ensure};

use crate::compute::{Cpu, Gpu, Instrument, Peaks};
use crate::config::Config;
use crate::engine::Machine;
use crate::models::architecture::precision;
use crate::models::trial::Size;
use checks::Findings;

pub fn run(config: &Config, timed: Option<Size>) -> Result<()> {
    println!("Antiphon {}", env!("CARGO_PKG_VERSION"));
    let machine = Machine::choose(config)?;
    describe_hardware();
    let mut findings = Findings::default();
    match machine {
        Machine::Cpu(mut devices) => {
            let cpu = devices.device(0);
            findings.begin(&format!("the CPU with {}", cpu.instructions()));
            findings.operations(cpu)?;
            finish(cpu, findings, config, timed)
        }
        Machine::Cuda(mut devices) => {
            let cuda = devices.device(0);
            findings.begin(&format!("cuda:{}", cuda.gpu().ordinal));
            findings.wrappers(cuda)?;
            cuda.allocate_exactly(true);
            findings.operations(cuda)?;
            cuda.allocate_exactly(false);
            finish(cuda, findings, config, timed)
        }
    }
}

fn finish<B: Instrument + Peaks>(
    device: &mut B,
    mut findings: Findings,
    config: &Config,
    timed: Option<Size>,
) -> Result<()> {
    findings.models(device)?;
    ensure!(findings.failed.is_empty(), "these gave wrong results: {}", findings.failed.join("; "));
    println!("All checks passed.");
    timed.map_or(Ok(()), |size| timings::run(device, size, precision(&config.compute)))
}

fn describe_hardware() {
    let listing = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let name =
        listing.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':')).map(|(_, name)| name.trim());
    let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get());
    println!(
        "CPU     {}, {cores} cores; can run {}",
        name.unwrap_or(std::env::consts::ARCH),
        Cpu::supported().join(", ")
    );
    let count = Gpu::count().inspect_err(|cause| println!("GPU     none: {cause}")).unwrap_or(0);
    for ordinal in 0..count {
        match Gpu::open(ordinal).and_then(|gpu| Ok((gpu.memory()?, gpu))) {
            Ok(((free, total), Gpu { name, capability, processors, .. })) => {
                let [free, total] = [free, total].map(|bytes| bytes as f64 / f64::from(1 << 30));
                println!(
                    "cuda:{ordinal}  {name}, sm_{capability}, {processors} multiprocessors, {free:.1} of {total:.1} GiB free"
                );
            }
            Err(cause) => println!("cuda:{ordinal}  not usable: {cause}"),
        }
    }
}
