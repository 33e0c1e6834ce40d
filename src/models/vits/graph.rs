//! A voice's layers and tensors, under the names that they have in PyTorch. Every shape is checked as it is taken.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use crate::compute::{Backend, Norm, Weights};
use crate::models::files::conv_weights;
use crate::models::tts::layer::Convolution;

/// The last step of the duration predictor takes off a mean, and scales.
pub const MEAN: &str = "dp.flows.0.m";
pub const SCALE: &str = "dp.flows.0.scale";

#[derive(Clone, Default)]
pub struct Graph {
    /// Each with its dilations and strides.
    pub layers: BTreeMap<String, BTreeMap<String, usize>>,
    pub tensors: BTreeMap<String, Tensor>,
}

#[derive(Clone)]
pub struct Tensor {
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

impl Graph {
    pub fn add_tensor(&mut self, name: &str, shape: &[usize], values: Vec<f32>) {
        self.tensors.insert(name.into(), Tensor { shape: shape.into(), values });
    }

    pub fn add_layer(&mut self, name: &str, spacings: &[(&str, usize)]) {
        self.layers.insert(name.into(), spacings.iter().map(|&(name, value)| (name.into(), value)).collect());
    }

    /// Makes a voice of several speakers into the voice of one. All that the others' layers learn of a speaker is a
    /// projection of its embedding, added to their outputs, so it goes into their biases.
    pub fn speak_as(&mut self, speaker: usize) -> Result<()> {
        if !self.layers.contains_key("emb_g") && speaker == 0 {
            return Ok(());
        }
        let (table, [speakers, width]) = self.weight("emb_g")?;
        ensure!(speaker < speakers, "its weights have only {speakers} speakers");
        let embedding = &table[speaker * width..][..width];
        let mut conditions = vec![("dp.cond".to_owned(), vec!["dp.pre".to_owned()])];
        conditions.push(("dec.cond".into(), vec!["dec.conv_pre".into()]));
        for coupling in 0..self.count(|index| format!("flow.flows.{}.pre", 2 * index)) {
            let wavenet = format!("flow.flows.{}.enc", 2 * coupling);
            let gate = |index| format!("{wavenet}.in_layers.{index}");
            conditions.push((format!("{wavenet}.cond_layer"), (0..self.count(gate)).map(gate).collect()));
        }
        for (condition, layers) in conditions {
            let Weights { values, bias, .. } = self.linear(&condition, width, None)?;
            let dot = |row: &[f32]| row.iter().zip(embedding).map(|(weight, value)| weight * value).sum::<f32>();
            let offset = |(output, row)| dot(row) + bias.as_ref().map_or(0.0, |bias: &Vec<f32>| bias[output]);
            let offsets: Vec<f32> = values.chunks(width).enumerate().map(offset).collect();
            let mut rest = &offsets[..];
            for layer in layers {
                let bias = self.tensors.get_mut(&format!("{layer}.bias")).map(|bias| &mut bias.values);
                let own = bias.and_then(|bias| Some((rest.split_off(..bias.len())?, bias)));
                let (own, bias) = own.with_context(|| format!("{condition} does not fit {layer}"))?;
                bias.iter_mut().zip(own).for_each(|(bias, offset)| *bias += offset);
            }
            ensure!(rest.is_empty(), "{condition} does not fit the layers around it");
        }
        Ok(())
    }

    /// How many layers there are whose names `name` gives for 0, 1, 2 and so on.
    pub fn count(&self, name: impl Fn(usize) -> String) -> usize {
        (0..).take_while(|&index| self.layers.contains_key(&name(index))).count()
    }

    pub fn tensor<const RANK: usize>(&self, name: &str) -> Result<(Vec<f32>, [usize; RANK])> {
        let Tensor { shape, values } =
            self.tensors.get(name).with_context(|| format!("its graph has no tensor {name} of 32-bit floats"))?;
        let size = shape.iter().try_fold(1, |size: usize, &dim| size.checked_mul(dim)).filter(|&size| size > 0);
        ensure!(size == Some(values.len()), "the tensor {name} does not fill its shape");
        ensure!(values.iter().all(|value| value.is_finite()), "the tensor {name} holds values that are not numbers");
        let shape =
            shape[..].try_into().ok().with_context(|| format!("the tensor {name} does not have {RANK} axes"))?;
        Ok((values.clone(), shape))
    }

    pub fn weight<const RANK: usize>(&self, layer: &str) -> Result<(Vec<f32>, [usize; RANK])> {
        self.tensor(&format!("{layer}.weight"))
    }

    /// One of a layer's attributes, which is 1 by default.
    pub fn spacing(&self, layer: &str, attribute: &str) -> Result<usize> {
        let spacings = self.layers.get(layer).with_context(|| format!("its graph has no layer {layer}"))?;
        let value = spacings.get(attribute).copied().unwrap_or(1);
        ensure!((1..=256).contains(&value), "{layer} has {attribute} of {}", value as isize);
        Ok(value)
    }

    pub fn bias(&self, layer: &str, outputs: usize) -> Result<Option<Vec<f32>>> {
        let name = format!("{layer}.bias");
        if !self.tensors.contains_key(&name) {
            return Ok(None);
        }
        let (bias, shape) = self.tensor(&name)?;
        ensure!(shape == [outputs], "the bias of {layer} does not fit its weights");
        Ok(Some(bias))
    }

    /// A convolution that must take `inputs` channels, and give `outputs` if that is known.
    pub fn conv(&self, layer: &str, inputs: usize, outputs: Option<usize>) -> Result<Convolution> {
        let (values, shape @ [filters, channels, taps]) = self.weight(layer)?;
        let fits = channels == inputs && outputs.is_none_or(|outputs| outputs == filters) && taps % 2 == 1;
        ensure!(fits, "{layer} has the shape {shape:?}, which does not fit the layers around it");
        let weights = conv_weights(&values, self.bias(layer, filters)?, inputs, taps);
        Ok(Convolution { weights, dilation: self.spacing(layer, "dilations")? })
    }

    /// A convolution with one tap.
    pub fn linear(&self, layer: &str, inputs: usize, outputs: Option<usize>) -> Result<Weights> {
        let weights = self.conv(layer, inputs, outputs)?.weights;
        ensure!(weights.taps == 1, "{layer} has {} taps, not one", weights.taps);
        Ok(weights)
    }

    pub fn norm<B: Backend>(&self, b: &mut B, layer: &str, width: usize) -> Result<Norm<B::Tensor>> {
        let mut part = |name: &str| {
            let (values, shape) = self.tensor(&format!("{layer}.{name}"))?;
            ensure!(shape == [width], "{layer} does not fit the layers around it");
            Ok(b.tensor(&values, width))
        };
        Ok(Norm { weight: part("gamma")?, bias: Some(part("beta")?), epsilon: 1e-5 })
    }
}
