//! Silero VAD 6.3 (<https://github.com/snakers4/silero-vad>, MIT): four convolutions over a spectrogram, and an LSTM.
//!
//! It is too small to gain from a batch or a GPU, so it runs on whichever thread has the audio.

use std::cell::RefCell;
use std::sync::LazyLock;

use anyhow::Result;

use crate::compute::{Activation, Backend, Conv, ConvSpan, Cpu, Merge, Precision, Shape, Weights};
use crate::media::Spectrum;
use crate::models::files::Tensors;

/// The new samples of a step.
pub const STEP: usize = 512;
/// It also reads this many of the step before, and as many mirrored ones after.
pub const CONTEXT: usize = 64;
const WINDOW: usize = 256;
const BINS: usize = WINDOW / 2 + 1;
const WIDTH: usize = 128;
const STRIDES: [usize; 4] = [1, 2, 2, 1];

type Matrix = <Cpu as Backend>::Matrix;
type Tensor = <Cpu as Backend>::Tensor;

struct Network {
    convs: [Matrix; 4],
    /// The input, forget, cell and output gates, each through `tanh`.
    gates: Matrix,
    head: Matrix,
}

struct Scratch {
    cpu: Cpu,
    spectrum: Spectrum,
    values: Vec<f32>,
    tensors: [Tensor; 2],
}

static NETWORK: LazyLock<Network> = LazyLock::new(|| Network::new().expect("it is built in"));

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::new(Scratch {
        cpu: Cpu::on_this_thread(),
        spectrum: Spectrum::new(WINDOW),
        values: Vec::new(),
        tensors: Default::default(),
    });
}

impl Network {
    fn new() -> Result<Self> {
        let (tensors, mut cpu) = (Tensors::embedded(include_bytes!("weights.safetensors.zst"))?, Cpu::on_this_thread());
        let lstm = |name: &str, shape: &[usize]| tensors.values(&format!("lstm_cell.{name}"), shape);
        let (from_input, from_state) =
            (lstm("weight_ih", &[4 * WIDTH, WIDTH])?, lstm("weight_hh", &[4 * WIDTH, WIDTH])?);
        let values =
            from_input.chunks(WIDTH).zip(from_state.chunks(WIDTH)).flat_map(|(a, b)| [a, b].concat()).collect();
        let biases = lstm("bias_ih", &[4 * WIDTH])?.into_iter().zip(lstm("bias_hh", &[4 * WIDTH])?);
        let bias = Some(biases.map(|(a, b)| a + b).collect());
        let gates = Weights { values, bias, inputs: 2 * WIDTH, taps: 1, activation: Activation::Tanh };
        // sigmoid(x) = (1 + tanh(x / 2)) / 2
        let gates = gates.scaled(&[0.5, 0.5, 1.0, 0.5].map(|factor| [factor; WIDTH]).concat());
        let mut conv = |name, outputs, inputs| -> Result<_> {
            Ok(cpu.matrix(&tensors.conv(name, outputs, inputs, 3)?.with(Activation::Relu), Precision::Int16))
        };
        Ok(Self {
            convs: [
                conv("conv1", 128, BINS)?,
                conv("conv2", 64, 128)?,
                conv("conv3", 64, 64)?,
                conv("conv4", WIDTH, 64)?,
            ],
            gates: cpu.matrix(&gates, Precision::Int16),
            head: cpu.matrix(&tensors.conv("final_conv", 1, WIDTH, 1)?, Precision::F32),
        })
    }
}

/// One stream's state.
pub struct Silero {
    hidden: [f32; WIDTH],
    cell: [f32; WIDTH],
}

impl Silero {
    pub fn new() -> Self {
        Self { hidden: [0.0; WIDTH], cell: [0.0; WIDTH] }
    }

    /// The probability of speech in a step, whose samples come after their context.
    pub fn step(&mut self, samples: &[f32; CONTEXT + STEP]) -> f32 {
        SCRATCH.with_borrow_mut(|Scratch { cpu, spectrum, values, tensors: [x, y] }| {
            let last = samples.len() - 1;
            let padded: [f32; STEP + 2 * CONTEXT] = std::array::from_fn(|at| samples[at.min(2 * last - at)]);
            values.clear();
            for window in padded.windows(WINDOW).step_by(WINDOW / 2) {
                values.extend(spectrum.magnitudes(window));
            }
            cpu.write(values, BINS, x);
            for (matrix, stride) in NETWORK.convs.iter().zip(STRIDES) {
                let span = ConvSpan { rows: x.rows().div_ceil(stride), ..ConvSpan::same(0..x.rows(), 3, 1) };
                cpu.conv(x, matrix, &Conv { stride, ..Conv::over(&[span]) }, y, Merge::SET);
                std::mem::swap(x, y);
            }

            cpu.read(x, values);
            values.extend(self.hidden);
            cpu.write(values, 2 * WIDTH, x);
            cpu.linear(x, &NETWORK.gates, y, Merge::SET);
            for (unit, (hidden, cell)) in self.hidden.iter_mut().zip(&mut self.cell).enumerate() {
                let sigmoid = |gate: usize| (1.0 + y[gate * WIDTH + unit]) / 2.0;
                *cell = sigmoid(1) * *cell + sigmoid(0) * y[2 * WIDTH + unit];
                *hidden = sigmoid(3) * cell.tanh();
            }

            cpu.write(&self.hidden.map(|value| value.max(0.0)), WIDTH, x);
            cpu.linear(x, &NETWORK.head, y, Merge::SET);
            1.0 / (1.0 + (-y[0]).exp())
        })
    }
}
