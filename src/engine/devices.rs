//! Which devices the models run on.

use std::num::NonZeroUsize;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use crate::compute::{Backend, Card, Cpu, Cuda, CudaError, Gpu};
use crate::config::{self, Config, Device};

pub enum Machine {
    Cpu(Devices<Cpu>),
    Cuda(Devices<Cuda>),
}

/// A site is where weights are loaded: the CPU, or one GPU. A CPU's workers take turns on its devices. A GPU runs
/// several streams at once, so each of its workers gets one of its own.
pub struct Devices<B> {
    pub sites: Vec<Vec<B>>,
    /// The GPU of each site, the default first. Empty on a CPU.
    gpus: Vec<usize>,
}

impl Machine {
    /// Fits the defaults to the GPU that [`Self::choose`] will take, if any. It reports no problem, since that will.
    /// It may start the process again, so it comes before a command has any other effect.
    pub fn suit(config: &mut Config) {
        let ordinal = match config.compute.device {
            Device::Cpu => return,
            Device::Auto => 0,
            Device::Cuda(ordinal) => ordinal,
        };
        if let Ok(card) = Card::find(ordinal) {
            config.suit_gpu(card.processors, card.memory_bytes);
        }
    }

    pub fn choose(config: &Config) -> Result<Self> {
        let first = match config.compute.device {
            Device::Cpu => return Self::cpu(&config.compute, "that was asked for"),
            Device::Cuda(ordinal) => open(ordinal).with_context(|| format!("cannot compute on cuda:{ordinal}"))?,
            Device::Auto => match open(0) {
                Ok(first) => first,
                Err(cause) => return Self::cpu(&config.compute, &cause.to_string()),
            },
        };
        let mut devices = Devices { gpus: vec![first.gpu().card.ordinal], sites: vec![vec![first]] };
        for (key, gpus) in config.placements() {
            for &ordinal in gpus {
                if !devices.gpus.contains(&ordinal) {
                    devices.sites.push(vec![open(ordinal).context(key)?]);
                    devices.gpus.push(ordinal);
                }
            }
        }
        let why = if config.compute.device == Device::Auto { "it is the first GPU" } else { "that was asked for" };
        let Card { ordinal, name, capability, .. } = &devices.sites[0][0].gpu().card;
        tracing::info!("computing on cuda:{ordinal}, {name} (sm_{capability}), because {why}");
        Ok(Self::Cuda(devices))
    }

    fn cpu(config: &config::Compute, why: &str) -> Result<Self> {
        let devices = cpu_devices(config)?;
        tracing::info!("computing on the CPU with {}, because {why}", devices[0].instructions());
        Ok(Self::Cpu(Devices { sites: vec![devices], gpus: Vec::new() }))
    }
}

fn open(ordinal: usize) -> Result<Cuda, CudaError> {
    Cuda::new(Arc::new(Gpu::open(ordinal)?), false)
}

pub fn cpu_devices(config: &config::Compute) -> Result<Vec<Cpu>> {
    let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let (threads, devices) = (if config.threads == 0 { cores } else { config.threads }, config.devices.get());
    ensure!(devices <= threads, "compute.devices is {devices}, but there are only {threads} threads to divide");
    let device = |index| Cpu::new((threads + index) / devices, &config.instructions);
    (0..devices).map(device).collect::<Result<_, _>>().context("compute.instructions")
}

impl<B: Backend> Devices<B> {
    /// Deals a stage's workers out among its GPUs, at least one to each. Gives each site, and how many it gets.
    pub fn deal(&self, gpus: &[usize], workers: NonZeroUsize) -> Vec<(usize, usize)> {
        let mut sites: Vec<usize> = (0..self.gpus.len()).filter(|&site| gpus.contains(&self.gpus[site])).collect();
        sites.resize(sites.len().max(1), 0);
        let share = |index: usize| ((workers.get() + index) / sites.len()).max(1);
        sites.iter().enumerate().map(|(index, &site)| (site, share(index))).collect()
    }

    /// The one that a site's weights are loaded with.
    pub fn device(&mut self, site: usize) -> &mut B {
        &mut self.sites[site][0]
    }
}
