//! A voice with random weights, laid out as Piper's medium voices are.

use anyhow::Result;

use super::card::{AudioCard, Card, EspeakCard, InferenceCard};
use super::graph::{Graph, MEAN, SCALE};
use super::hifigan::Chunk;
use super::synthesis::{Phase, Synthesis};
use super::{Scratch, Vits};
use crate::compute::{Backend, Precision};
use crate::models::files::random_values;
use crate::models::tts::Manner;

/// Every symbol lasts between two and three frames, so that rounding cannot change a clause's length.
const DURATION_SCALE: f32 = 0.01;
const LOG_FRAMES: f32 = 0.9;
/// The speed at which that comes to about 14 letters a second.
pub const PACE: f32 = 1.25;

struct Builder(Graph);

impl Builder {
    fn tensor(&mut self, name: &str, shape: &[usize]) {
        self.0.add_tensor(name, shape, random_values(name, shape));
    }

    fn layer(&mut self, name: &str, shape: [usize; 3], outputs: usize, attribute: (&str, usize)) {
        self.tensor(&format!("{name}.weight"), &shape);
        self.tensor(&format!("{name}.bias"), &[outputs]);
        self.0.add_layer(name, &[attribute]);
    }

    fn conv(&mut self, layer: &str, inputs: usize, outputs: usize, taps: usize, dilation: usize) {
        self.layer(layer, [outputs, inputs, taps], outputs, ("dilations", dilation));
    }

    fn norm(&mut self, layer: &str, width: usize) {
        ["gamma", "beta"].into_iter().for_each(|part| self.tensor(&format!("{layer}.{part}"), &[width]));
    }

    fn text_encoder(&mut self, width: usize, layers: usize) {
        self.tensor("enc_p.emb.weight", &[256, width]);
        for layer in 0..layers {
            for part in ["q", "k", "v", "o"] {
                self.conv(&format!("enc_p.encoder.attn_layers.{layer}.conv_{part}"), width, width, 1, 1);
            }
            for (which, part, inputs, outputs) in [(1, "k", width, 4 * width), (2, "v", 4 * width, width)] {
                self.tensor(&format!("enc_p.encoder.attn_layers.{layer}.emb_rel_{part}"), &[1, 9, width / 2]);
                self.conv(&format!("enc_p.encoder.ffn_layers.{layer}.conv_{which}"), inputs, outputs, 3, 1);
                self.norm(&format!("enc_p.encoder.norm_layers_{which}.{layer}"), width);
            }
        }
        self.conv("enc_p.proj", width, 2 * width, 1, 1);
    }

    fn durations(&mut self, width: usize) {
        for (stack, inputs, outputs) in
            [("dp", width, width), ("dp.flows.3", 1, 29), ("dp.flows.5", 1, 29), ("dp.flows.7", 1, 29)]
        {
            self.conv(&format!("{stack}.pre"), inputs, width, 1, 1);
            for (layer, dilation) in [1, 3, 9].into_iter().enumerate() {
                self.conv(&format!("{stack}.convs.convs_sep.{layer}"), 1, width, 3, dilation);
                self.conv(&format!("{stack}.convs.convs_1x1.{layer}"), width, width, 1, 1);
                (1..=2).for_each(|which| self.norm(&format!("{stack}.convs.norms_{which}.{layer}"), width));
            }
            self.conv(&format!("{stack}.proj"), width, outputs, 1, 1);
        }
        self.0.add_tensor(MEAN, &[2, 1], vec![-LOG_FRAMES / DURATION_SCALE; 2]);
        self.0.add_tensor(SCALE, &[2, 1], vec![DURATION_SCALE; 2]);
    }

    fn flow(&mut self, width: usize, layers: usize) {
        for coupling in ["flow.flows.0", "flow.flows.2", "flow.flows.4", "flow.flows.6"] {
            self.conv(&format!("{coupling}.pre"), width / 2, width, 1, 1);
            for layer in 0..layers {
                self.conv(&format!("{coupling}.enc.in_layers.{layer}"), width, 2 * width, 5, 1);
                let outputs = if layer + 1 < layers { 2 * width } else { width };
                self.conv(&format!("{coupling}.enc.res_skip_layers.{layer}"), width, outputs, 1, 1);
            }
            self.conv(&format!("{coupling}.post"), width, width / 2, 1, 1);
        }
    }

    fn vocoder(&mut self, latent: usize, mut channels: usize, strides: &[usize]) {
        self.conv("dec.conv_pre", latent, channels, 7, 1);
        for (stage, &stride) in strides.iter().enumerate() {
            let shape = [channels, channels / 2, 2 * stride];
            channels /= 2;
            self.layer(&format!("dec.ups.{stage}"), shape, channels, ("strides", stride));
            for (block, (taps, dilations)) in [(3, [1, 2]), (5, [2, 6]), (7, [3, 12])].into_iter().enumerate() {
                for (layer, dilation) in dilations.into_iter().enumerate() {
                    self.conv(
                        &format!("dec.resblocks.{}.convs.{layer}", 3 * stage + block),
                        channels,
                        channels,
                        taps,
                        dilation,
                    );
                }
            }
        }
        self.conv("dec.conv_post", channels, 1, 7, 1);
    }
}

pub fn graph(width: usize, [text_layers, flow_layers]: [usize; 2], channels: usize, strides: &[usize]) -> Graph {
    let mut builder = Builder(Graph::default());
    builder.text_encoder(width, text_layers);
    builder.durations(width);
    builder.flow(width, flow_layers);
    builder.vocoder(width, channels, strides);
    builder.0
}

pub fn card() -> Card {
    // These hold all of the IPA that espeak-ng writes.
    let symbols = (' '..='χ').chain(['ᵻ']);
    Card {
        audio: AudioCard { sample_rate: 22_050 },
        espeak: EspeakCard { voice: "en-us".into() },
        inference: InferenceCard { noise_scale: 0.667, length_scale: 1.0, noise_w: 0.8 },
        phoneme_id_map: symbols.map(|symbol| (symbol.into(), vec![u32::from(symbol) % 256])).collect(),
        ..Card::default()
    }
}

impl<B: Backend> Vits<B> {
    pub fn untrained(b: &mut B, is_tiny: bool, precision: Precision) -> Result<Self> {
        let graph = if is_tiny { graph(20, [2, 2], 24, &[4, 2]) } else { graph(192, [6, 4], 256, &[8, 8, 4]) };
        Self::new(b, card(), &graph, precision)
    }

    /// What an untrained voice's duration predictor makes of some ids, before that is scaled down to almost nothing.
    pub fn raw_durations(&self, b: &mut B, ids: &[u32], s: &mut Scratch<B>) -> Vec<f32> {
        self.text.embed(b, ids, s);
        self.text.encode(b, &[ids.len()], 0..self.text.layers(), s);
        let lengths = self.durations.predict(b, &[ids.len()], &random_values("noise", &[2 * ids.len(), 1]), s);
        lengths.into_iter().map(|length| (length.ln() - LOG_FRAMES) / DURATION_SCALE).collect()
    }

    /// Takes one clause through every phase.
    pub(super) fn synthesise(&self, b: &mut B, symbols: &str, manner: Manner, s: &mut Scratch<B>) -> Synthesis {
        let mut clause = self.begin(&symbols.chars().collect::<Vec<_>>(), manner);
        while clause.phase != Phase::Done {
            clause.draw_noise();
            self.advance(b, &mut [&mut clause], usize::MAX, s);
        }
        clause
    }

    /// The first `frames` of a clause, as a reply's first chunk is made.
    pub fn first_sound(&self, b: &mut B, symbols: &str, frames: usize, s: &mut Scratch<B>) -> Vec<f32> {
        let clause = self.synthesise(b, symbols, Manner { speed: 1.0, noise: 1.0, seed: 1 }, s);
        let chunk = Chunk { frames: &clause.values, wanted: 0..frames.min(clause.frames()) };
        self.hifigan.decode(b, &[chunk], s).swap_remove(0)
    }
}
