//! From a clause's frames to its spectrogram, by iSTFTNet (Kaneko et al., <https://arxiv.org/abs/2203.02395>).

use anyhow::Result;

use super::builder::{Block, Builder, EPSILON, identity};
use super::op::Slot::{Inner, Kept, Normed, Source, Style, X, Y, Z};
use super::op::{Convolve, Kind, Rate, Slot};
use super::program::{Pass, Program};
use super::signal::{Excitation, FEATURES, STFT_HOP};
use super::{Frames, Sizes};
use crate::compute::{Backend, Weights};
use crate::models::tts::layer::{spread_inputs, spread_outputs, upsampling};

const NODES: &str = "/decoder/decoder";
const LEAK: f32 = 0.1;
const FINAL_LEAK: f32 = 0.01;
const DILATIONS: [usize; 3] = [1, 3, 5];

pub struct Decoder<B: Backend> {
    sizes: Sizes,
    /// They bring the pitch and the energy down to the frames' rate.
    curve_filters: [Weights; 2],
    pub excitation: Excitation,
    pub program: Program<B>,
}

impl<B: Backend> Decoder<B> {
    pub fn load(net: &mut Builder<B>) -> Result<Self> {
        let (graph, sizes) = (net.graph, *net.sizes);
        let filter = |curve| graph.conv(&format!("{NODES}/{curve}_conv"), [1, 1, 3]);
        frame_blocks(net)?;
        generator(net)?;
        Ok(Self {
            sizes,
            curve_filters: [filter("F0")?, filter("N")?],
            excitation: Excitation::load(graph, STFT_HOP * sizes.strides[0] * sizes.strides[1])?,
            program: net.finish(&[(Z, sizes.hidden + 2), (Source, FEATURES), (Style, sizes.style)]),
        })
    }

    /// Samples to a frame.
    pub fn hop(&self) -> usize {
        2 * self.excitation.hop
    }

    /// `source` is the spectrogram of the frames' excitation.
    pub fn pass(&self, frames: &Frames, source: Vec<f32>) -> Pass<B> {
        let (width, mut rows) = (self.sizes.hidden, Vec::new());
        for (frame, token) in frames.tokens.iter().enumerate() {
            rows.extend_from_slice(&frames.text[token * width..][..width]);
            for (curve, Weights { values, bias, .. }) in self.curve_filters.iter().enumerate() {
                let value =
                    |tap: usize| (2 * frame + tap).checked_sub(1).map_or(0.0, |half| frames.curves[half][curve]);
                rows.push((0..3).map(|tap| values[tap] * value(tap)).chain(bias.iter().flatten().copied()).sum());
            }
        }
        Pass::new(frames.tokens.len(), vec![rows, source, frames.style.clone()])
    }
}

/// From the text, pitch and energy in `Z` to `X`, at twice the rate. Each block but the first reads, after the result
/// of the last, a narrow copy of the text and both curves.
fn frame_blocks<B: Backend>(net: &mut Builder<B>) -> Result<()> {
    let Sizes { hidden, decoder, narrow_text, .. } = *net.sizes;
    let text = net.graph.conv(&format!("{NODES}/asr_res/asr_res.0"), [narrow_text, hidden, 1])?;
    let text = spread_inputs(&text, hidden + 2, |at| (at < hidden).then_some(at));
    let copy = text.stack(spread_inputs(&identity(2), hidden + 2, |at| at.checked_sub(hidden)));
    let width = decoder + copy.outputs();
    net.conv([Z, Kept], spread_outputs(&copy, width, |at| Some((at.checked_sub(decoder)?, 1.0))), None);

    let block = Block { inputs: width, outputs: decoder, doubles_rate: false, joined: Some((Kept, width)) };
    net.block([Z, X], &format!("{NODES}/encode"), Block { inputs: hidden + 2, ..block })?;
    for (index, path) in [[X, Y], [Y, X], [X, Y]].into_iter().enumerate() {
        net.block(path, &format!("{NODES}/decode.{index}"), block)?;
    }
    net.block(
        [Y, X],
        &format!("{NODES}/decode.3"),
        Block { outputs: hidden, doubles_rate: true, joined: None, ..block },
    )
}

/// Each stage raises the rate of `X`, adds what it makes of the excitation, and averages three residual blocks. Here
/// they are summed, and the next layer's weights divide.
fn generator<B: Backend>(net: &mut Builder<B>) -> Result<()> {
    let (graph, &Sizes { hidden, strides, taps, .. }) = (net.graph, net.sizes);
    let name = |layer: &str, index: usize| format!("{NODES}/generator/{layer}.{index}");
    let average = |mut weights: Weights| {
        weights.values.iter_mut().for_each(|value| *value /= taps.len() as f32);
        weights
    };
    let spectrogram = Rate { per: net.rate.per * strides[0] * strides[1], extra: 1 };
    for (stage, stride) in strides.into_iter().enumerate() {
        let (before, width, is_last) = (net.rate, hidden >> (stage + 1), stage == 1);
        net.rate = Rate { per: before.per * stride, extra: is_last.into() };

        let step = spectrogram.per / net.rate.per;
        let shape = [width, FEATURES, if is_last { 1 } else { 2 * step }];
        let source = net.layer(graph.conv(&name("noise_convs", stage), shape)?, 1);
        let source = Convolve { stride: step, padding: step / 2, ..source };
        net.push_between([Source, Y], [spectrogram, net.rate], Kind::Conv(source));
        snake_block(net, [Y, Y], &name("noise_res", stage), width, taps[stage + 1])?;

        let node = format!("{}/ConvTranspose", name("ups", stage));
        let (kernel, bias) =
            (graph.input(&node, 1, &[2 * width, width, 2 * stride])?, graph.input(&node, 2, &[width])?);
        let up = upsampling(&kernel, Some(bias), [2 * width, width], stride);
        let up = net.layer(if stage > 0 { average(up) } else { up }, 1);
        let up = Convolve { padding: 1, leak: LEAK, unfolds: stride, ..up };
        net.push_between([X, Inner], [before, Rate { extra: 1, ..before }], Kind::Conv(up));
        let raised = Rate { per: net.rate.per, extra: stride };
        net.push_between([Inner, Y], [raised, net.rate], Kind::Add { skipped: stride / 2, reflects: is_last });

        for (index, own_taps) in taps.into_iter().enumerate() {
            let block = name("resblocks", stage * taps.len() + index);
            snake_block(net, [Y, if index == 0 { X } else { Z }], &block, width, own_taps)?;
            if index > 0 {
                net.push([Z, X], Kind::Add { skipped: 0, reflects: false });
            }
        }
    }
    let last = average(graph.conv(&format!("{NODES}/generator/conv_post"), [FEATURES, hidden / 4, 7])?);
    let last = Convolve { leak: FINAL_LEAK, ..net.layer(last, 1) };
    net.push([X, Kept], Kind::Conv(last));
    Ok(())
}

fn snake_block<B: Backend>(net: &mut Builder<B>, path: [Slot; 2], name: &str, width: usize, taps: usize) -> Result<()> {
    let [mut from, to] = path;
    for (index, dilation) in DILATIONS.into_iter().enumerate() {
        for (half, [from, to], dilation, plus) in [(1, [from, Inner], dilation, None), (2, [Inner, to], 1, Some(from))]
        {
            let alpha = format!("{}.alpha{half}.{index}", name[1..].replace('/', "."));
            let alpha = net.graph.tensor(&alpha, &[1, width, 1])?;
            let waves = Vec::from_iter(alpha.iter().copied().chain(alpha.iter().map(|alpha| alpha.recip())));
            let waves = Some(net.b.tensor(&waves, width));
            let affine = net.affine(&format!("{name}/adain{half}.{index}"), width)?;
            net.push([from, Normed], Kind::Modulate { affine, epsilon: Some(EPSILON), leak: 1.0, waves });
            let conv = net.graph.conv(&format!("{name}/convs{half}.{index}"), [width, width, taps])?;
            let conv = Convolve { plus, ..net.layer(conv, dilation) };
            net.push([Normed, to], Kind::Conv(conv));
        }
        from = to;
    }
    Ok(())
}
