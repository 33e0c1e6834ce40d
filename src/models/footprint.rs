//! The memory that a model will take, found by running its loader on no weights. It needs only the config, so a model
//! that cannot fit is refused before it is downloaded.

use anyhow::{Result, bail};

use super::files::Tensors;
use crate::compute::{Backend, Cpu, KvShape, Precision, QUANT_BLOCK, Reference, Room};

/// Counts of weights.
#[derive(Debug, Default)]
pub struct Footprint {
    int8: usize,
    /// In matrices that are not quantised.
    full: usize,
    /// In matrices that are f32 on a GPU too.
    wide: usize,
    /// Outside any matrix.
    plain: usize,
    largest: usize,
    /// The keys and values of the longest sequences.
    cache: usize,
    #[cfg(test)]
    pub shapes: std::collections::BTreeMap<String, Vec<usize>>,
}

impl Footprint {
    pub fn of<T>(load: impl FnOnce(&mut Reference, &Tensors) -> Result<T>) -> Result<Self> {
        Tensors::survey(|tensors| load(&mut Reference::of::<Cpu>(), tensors).map(drop))
    }

    /// `part` is the shape of what is read of it.
    pub(super) fn count(&mut self, _name: &str, [_shape, part]: [&[usize]; 2], packed: Option<Precision>) {
        let count = part.iter().fold(1_usize, |count, &size| count.saturating_mul(size));
        let total = match packed {
            Some(Precision::Int8) => &mut self.int8,
            Some(Precision::Int16 | Precision::F32 | Precision::Bf16) => &mut self.full,
            Some(Precision::TrueF32) => &mut self.wide,
            None => &mut self.plain,
        };
        (*total, self.largest) = (total.saturating_add(count), self.largest.max(count));
        #[cfg(test)]
        self.shapes.insert(_name.into(), _shape.into());
    }

    pub fn with_cache(self, KvShape { layers, heads, head_dim }: KvShape, tokens: usize) -> Self {
        Self { cache: self.cache.saturating_add(tokens.saturating_mul(2 * layers * heads * head_dim)), ..self }
    }

    pub fn with_floats(self, count: usize) -> Self {
        Self { plain: self.plain.saturating_add(count), ..self }
    }

    /// Adds a model that is loaded beside this one.
    pub fn add(&mut self, other: &Self) {
        let Self { int8, full, wide, plain, cache, .. } = self;
        let others = [other.int8, other.full, other.wide, other.plain, other.cache];
        for (own, more) in [int8, full, wide, plain, cache].into_iter().zip(others) {
            *own = own.saturating_add(more);
        }
        self.largest = self.largest.max(other.largest);
    }

    pub fn bytes(&self, on_gpu: bool) -> f64 {
        // The machine's memory also holds each tensor in f32 while it is packed.
        let (full, passing) = if on_gpu { (2.0, 0.0) } else { (4.0, 4.0) };
        let int8 = 1.0 + 2.0 / QUANT_BLOCK as f64;
        let parts = [
            (self.int8, int8),
            (self.full, full),
            (self.wide, 4.0),
            (self.plain, 4.0),
            (self.largest, passing),
            (self.cache, 2.0),
        ];
        parts.into_iter().map(|(count, bytes)| count as f64 * bytes).sum()
    }

    pub fn ensure_room(&self, b: &impl Backend) -> Result<()> {
        let Some(Room { free_bytes, gpu }) = b.room() else { return Ok(()) };
        let (needed, free) = (self.bytes(gpu.is_some()), free_bytes as f64);
        if needed <= free {
            return Ok(());
        }
        let holder = gpu.map_or("this machine, within the process's limits,".into(), |gpu| format!("GPU {gpu}"));
        let advice = if self.full.max(self.wide) > self.int8 { "; compute.weights = \"int8\" takes less" } else { "" };
        bail!(
            "it needs {} of memory for its weights and one context, and {holder} has {} free{advice}",
            size(needed),
            size(free)
        )
    }
}

fn size(bytes: f64) -> String {
    if bytes < 1e9 { format!("{:.0} MB", bytes / 1e6) } else { format!("{:.1} GB", bytes / 1e9) }
}
