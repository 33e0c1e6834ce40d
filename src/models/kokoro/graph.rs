//! The weights in Kokoro's ONNX file, by the names of their nodes. Every shape is checked as it is taken.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::compute::{Activation, Weights};
use crate::models::files::conv_weights;
use crate::models::onnx::{self, Initializer};

pub enum Graph {
    Stored {
        /// Each node's inputs.
        nodes: HashMap<String, Vec<String>>,
        tensors: HashMap<String, Initializer>,
    },
    /// Makes up a tensor from its name and shape. A node's input is named `node#index`.
    Random(fn(&str, &[usize]) -> Vec<f32>),
}

impl Graph {
    pub fn read(path: &Path) -> Result<Self> {
        let onnx::Graph { nodes, initializers } = onnx::read(path)?;
        Ok(Self::Stored {
            nodes: nodes.into_iter().map(|node| (node.name, node.inputs)).collect(),
            tensors: initializers.into_iter().map(|tensor| (tensor.name.clone(), tensor)).collect(),
        })
    }

    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let tensor = match self {
            Self::Stored { tensors, .. } => tensors.get(name),
            Self::Random(make) => return Ok(make(name, shape)),
        };
        let found = tensor.and_then(|tensor| Some((tensor.shape(), tensor.floats()?)));
        let (found, values) = found.with_context(|| format!("its graph has no tensor {name} of 32-bit floats"))?;
        ensure!(found == shape, "the tensor {name} has the shape {found:?}, and Kokoro's has {shape:?}");
        ensure!(values.len() == shape.iter().product::<usize>(), "the tensor {name} does not fill its shape");
        ensure!(values.iter().all(|value| value.is_finite()), "the tensor {name} holds values that are not numbers");
        Ok(values)
    }

    /// The exporter has folded most weights into constants, which have lost their own names.
    pub fn input(&self, node: &str, index: usize, shape: &[usize]) -> Result<Vec<f32>> {
        let Self::Stored { nodes, .. } = self else { return self.tensor(&format!("{node}#{index}"), shape) };
        let name = nodes.get(node).and_then(|inputs| inputs.get(index));
        self.tensor(name.with_context(|| format!("its graph has no weights for a node {node}"))?, shape)
    }

    pub fn unbiased_conv(&self, layer: &str, shape @ [_, inputs, taps]: [usize; 3]) -> Result<Weights> {
        Ok(conv_weights(&self.input(&format!("{layer}/Conv"), 1, &shape)?, None, inputs, taps))
    }

    /// The shape is outputs, inputs and taps.
    pub fn conv(&self, layer: &str, shape: [usize; 3]) -> Result<Weights> {
        let bias = Some(self.input(&format!("{layer}/Conv"), 2, &shape[..1])?);
        Ok(Weights { bias, ..self.unbiased_conv(layer, shape)? })
    }

    /// `bias` is a tensor's name.
    pub fn linear(&self, layer: &str, bias: &str, inputs: usize, outputs: usize) -> Result<Weights> {
        let by_input = self.input(&format!("{layer}/MatMul"), 1, &[inputs, outputs])?;
        let values = (0..outputs).flat_map(|output| by_input[output..].iter().step_by(outputs)).copied().collect();
        let bias = Some(self.tensor(bias, &[outputs])?);
        Ok(Weights { values, bias, inputs, taps: 1, activation: Activation::None })
    }

    /// From a style to the factors and offsets that an adaptive norm gives `width` channels.
    pub fn affine(&self, norm: &str, style: usize, width: usize) -> Result<Weights> {
        let node = format!("{norm}/fc/Gemm");
        let (values, mut bias) = (self.input(&node, 1, &[2 * width, style])?, self.input(&node, 2, &[2 * width])?);
        bias[..width].iter_mut().for_each(|factor| *factor += 1.0);
        Ok(Weights { values, bias: Some(bias), inputs: style, taps: 1, activation: Activation::None })
    }
}
