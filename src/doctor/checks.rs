//! A device against the scalar reference.

use anyhow::{Context, Result};
use fastrand::Rng;

use crate::compute::twins::{cases, distance, experts, tiled_product};
use crate::compute::{Backend, Cuda, Instrument, Precision, Reference};
use crate::models::trial::{self, Size, Trial};
use crate::models::{kokoro, parakeet, qwen3_omni};

/// Rounding adds up over a model's layers. On a CPU the last bit also decides how a key is rounded to f16.
const MODEL_TOLERANCE: f32 = 1e-2;
/// The same, where the last bit decides how an input is rounded to int8 or to bf16.
const ROUNDED_MODEL_TOLERANCE: f32 = 5e-2;
/// Of a product in true f32, whose sums are all that is rounded.
const TRUE_F32_TOLERANCE: f32 = 2e-6;

#[derive(Default)]
pub struct Findings {
    pub failed: Vec<String>,
}

type Model<B> = fn(&mut B) -> Result<Trial<B>>;

fn models<B: Backend>() -> [(&'static str, Model<B>); 12] {
    [
        ("Whisper", |b| trial::hearing(b, Size::Tiny, Precision::F32)),
        ("Parakeet", |b| parakeet::trial::hearing(b, Size::Tiny, Precision::F32)),
        ("SigLIP", |b| trial::sight(b, Size::Tiny, Precision::F32)),
        ("Llama", |b| trial::thinker(b, Size::Tiny, Precision::F32)),
        ("Llama in int8", |b| trial::thinker(b, Size::Tiny, Precision::Int8)),
        ("Llama in bf16", |b| trial::thinker(b, Size::Tiny, Precision::Bf16)),
        ("Llama in true f32", |b| trial::thinker(b, Size::Tiny, Precision::TrueF32)),
        ("Qwen3-MoE", trial::experts),
        ("Qwen3-Omni", |b| qwen3_omni::trial::omni(b, Precision::F32)),
        ("Qwen3-Omni in int8", |b| qwen3_omni::trial::omni(b, Precision::Int8)),
        ("VITS", |b| trial::voice(b, Size::Tiny)),
        ("Kokoro", kokoro::untrained::trial),
    ]
}

impl Findings {
    pub fn begin(&self, device: &str) {
        println!("\nChecking {device} against the scalar reference. An error is a share of the largest value.");
        println!("{:38}{:>6}{:>10}{:>10}", "", "cases", "error", "limit");
    }

    /// The cases are numbered from zero.
    fn note(&mut self, name: &str, errors: &[f32], limit: f32) {
        let (case, worst) = errors.iter().enumerate().max_by(|a, b| a.1.total_cmp(b.1)).unwrap_or((0, &f32::INFINITY));
        let verdict = if *worst <= limit { "ok".into() } else { format!("WRONG in case {case}") };
        println!("{name:38}{:6}{worst:10.1e}{limit:10.0e}  {verdict}", errors.len());
        self.failed.extend((*worst > limit).then(|| name.into()));
    }

    pub fn wrappers(&mut self, cuda: &mut Cuda) -> Result<()> {
        let verdicts = cuda.check_wrappers();
        cuda.synchronize().context("while checking the instructions")?;
        for (name, is_right) in verdicts {
            self.note(&format!("instruction: {name}"), &[f32::from(!is_right)], 0.0);
        }
        Ok(())
    }

    /// Which kernel a product gets depends on the card, so each is made to take one in every format, whole and split.
    pub fn tiles(&mut self, cuda: &mut Cuda) -> Result<()> {
        let (reference, mut exact) = (&mut Reference::of::<Cuda>(), Vec::new());
        for tile in cuda.tiles() {
            let (size, mut errors) = ([tile.rows, tile.cols], Vec::new());
            for splits in [1, 3] {
                cuda.force_tile(Some((tile, splits)));
                let rng = |case: usize| Rng::with_seed((8 * splits + case) as u64);
                let mut error = |case, precision| {
                    let found = tiled_product(cuda, &mut rng(case), size, precision);
                    distance(&found, &tiled_product(reference, &mut rng(case), size, precision))
                };
                errors.extend(
                    (0..).zip([Precision::Int8, Precision::F32, Precision::Bf16]).map(|(i, own)| error(i, own)),
                );
                exact.push(error(3, Precision::TrueF32));
                errors.push(distance(&experts(cuda, &mut rng(0)), &experts(reference, &mut rng(0))));
            }
            cuda.synchronize().with_context(|| format!("in {tile}"))?;
            self.note(&format!("kernel: {tile}"), &errors, Cuda::TOLERANCE);
        }
        cuda.force_tile(None);
        self.note("kernel: true f32", &exact, TRUE_F32_TOLERANCE);
        Ok(())
    }

    pub fn operations<B: Instrument>(&mut self, device: &mut B) -> Result<()> {
        for ((name, seeds, own), (_, _, twin)) in cases().into_iter().zip(cases()) {
            let mut error = |seed| {
                let found = own(device, &mut Rng::with_seed(seed));
                device.synchronize().with_context(|| format!("in case {seed} of {name}"))?;
                Ok(distance(&found, &twin(&mut Reference::of::<B>(), &mut Rng::with_seed(seed))))
            };
            self.note(name, &(0..seeds).map(&mut error).collect::<Result<Vec<_>>>()?, B::TOLERANCE);
        }
        Ok(())
    }

    pub fn models<B: Instrument>(&mut self, device: &mut B) -> Result<()> {
        for ((name, own), (_, twin)) in models().into_iter().zip(models()) {
            let found = own(device)?(device);
            device.synchronize().with_context(|| format!("in a tiny {name}"))?;
            let reference = &mut Reference::of::<B>();
            let expected = twin(reference)?(reference);
            let errors: Vec<f32> =
                found.iter().zip(&expected).map(|(found, expected)| distance(found, expected)).collect();
            let is_rounded = name.ends_with(if B::ROUNDS_INPUTS { "int8" } else { "bf16" });
            let limit = if is_rounded { ROUNDED_MODEL_TOLERANCE } else { MODEL_TOLERANCE };
            self.note(&format!("tiny model: {name}"), &errors, limit);
        }
        Ok(())
    }
}
