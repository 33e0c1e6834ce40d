//! Names the weights of a voice's ONNX file. Its nodes serve only to say which layer each belongs to.
//!
//! A node's own name cannot: PyTorch before 1.13 only numbers them, and Piper's older voices are from then.

use std::collections::HashMap;

use super::graph::{Graph, MEAN, SCALE};
use crate::models::onnx::{self, Node};

pub fn layers(onnx::Graph { nodes, initializers }: onnx::Graph) -> Graph {
    let tensors: HashMap<_, _> = initializers.iter().map(|tensor| (tensor.name.as_str(), tensor)).collect();
    let mut graph = Graph::default();
    let mut names: HashMap<String, &str> = tensors.keys().map(|&name| (name.into(), name)).collect();
    for (node, layer, weight) in nodes.iter().filter_map(layer_of) {
        let spacings = node.attributes.iter().filter_map(|own| Some((own.name.as_str(), *own.ints.first()? as usize)));
        graph.add_layer(layer, &spacings.collect::<Vec<_>>());
        names.insert(format!("{layer}.weight"), weight);
    }
    let scale = duration_scale(&nodes);
    names.extend(scale.map(|(tensor, _)| (SCALE.into(), tensor)));
    // Each only once, or a small file could name one tensor many times.
    let mut unnamed = tensors;
    let mut names = Vec::from_iter(names);
    names.sort_by(|a, b| (a.0 == a.1, &a.0).cmp(&(b.0 == b.1, &b.0)));
    for (name, source) in names {
        let Some(tensor) = unnamed.remove(source) else { continue };
        let Some(mut values) = tensor.floats() else { continue };
        if name == SCALE && scale.is_some_and(|(_, is_logarithm)| is_logarithm) {
            values.iter_mut().for_each(|value| *value = value.exp());
        }
        graph.add_tensor(&name, &tensor.shape(), values);
    }
    graph
}

/// The layer that a node is, and its weights. Those that were normalised have lost their name, but no bias has.
fn layer_of(node: &Node) -> Option<(&Node, &str, &str)> {
    let (layer, weight) = match (node.operator.as_str(), &node.inputs[..]) {
        ("Conv" | "ConvTranspose", [_, weight, bias]) => (bias.strip_suffix(".bias")?, weight),
        ("Conv", [_, weight]) => (weight.strip_suffix(".weight")?, weight),
        ("Gather", [table, ids]) if ids == "input" => ("enc_p.emb", table),
        ("Gather", [table, ids]) if ids == "sid" => ("emb_g", table),
        _ => return None,
    };
    // Any other name is an optimiser's, which may have moved arithmetic into them.
    let is_anonymous = weight.starts_with("onnx::") || weight.bytes().all(|byte| byte.is_ascii_digit());
    (is_anonymous || weight.ends_with(".weight") || node.operator == "Gather").then_some((node, layer, weight))
}

/// The tensor that scales durations once their mean is taken off, and whether it holds logarithms. A graph whose
/// constants have been folded has no `Exp` there.
fn duration_scale(nodes: &[Node]) -> Option<(&str, bool)> {
    let all = |operator: &'static str| nodes.iter().filter(move |node| node.operator == operator);
    let centred = all("Sub").find(|node| node.inputs.iter().any(|input| input == MEAN))?.outputs.first()?;
    let factor = all("Mul").find(|node| node.inputs.first() == Some(centred))?.inputs.get(1)?;
    match all("Exp").find(|node| node.outputs.contains(factor)) {
        Some(exponential) => Some((exponential.inputs.first()?, true)),
        None => Some((factor, false)),
    }
}
