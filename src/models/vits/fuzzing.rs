//! An ONNX file as a voice's weights.
//!
//! Chance never makes a whole voice, so what the file holds is laid over a small one, which then has to speak.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::graph::Graph;
use super::{Scratch, Vits, untrained};
use crate::compute::{Cpu, Precision};
use crate::models::files::random_values;

static VOICE: LazyLock<Graph> = LazyLock::new(|| {
    let mut graph = untrained::graph(4, [1, 2], 4, &[4, 2]);
    let couplings = [0, 2, 4, 6].map(|index| (format!("flow.flows.{index}.enc.cond_layer"), vec![16, 3, 1]));
    let others = [("emb_g", vec![2, 3]), ("dp.cond", vec![4, 3, 1]), ("dec.cond", vec![4, 3, 1])];
    for (layer, shape) in couplings.into_iter().chain(others.map(|(layer, shape)| (layer.into(), shape))) {
        graph.add_layer(&layer, &[]);
        graph.add_tensor(&format!("{layer}.weight"), &shape, random_values(&layer, &shape));
    }
    assert!(load(&mut Cpu::new(1, "auto").unwrap(), graph.clone()).is_ok());
    graph
});

fn load(cpu: &mut Cpu, mut graph: Graph) -> anyhow::Result<Vits<Cpu>> {
    graph.speak_as(1)?;
    Vits::new(cpu, untrained::card(), &graph, Precision::F32)
}

pub fn onnx(bytes: &[u8]) {
    let Some(changes) = crate::models::onnx::parse(bytes).map(super::onnx::layers) else { return };
    let (mut graph, cpu) = (VOICE.clone(), &mut Cpu::new(1, "auto").unwrap());
    for (name, mut tensor) in changes.tensors {
        let size = tensor.shape.iter().fold(1_usize, |size, &dim| size.saturating_mul(dim));
        tensor.values = tensor.values.into_iter().cycle().take(size.min(4096)).collect();
        graph.tensors.insert(picked(&VOICE.tensors, &name), tensor);
    }
    for (name, spacings) in changes.layers {
        match spacings.is_empty() {
            true => graph.layers.remove(&picked(&VOICE.layers, &name)),
            false => graph.layers.insert(picked(&VOICE.layers, &name), spacings),
        };
    }
    if let Ok(vits) = load(cpu, graph) {
        let sound = vits.first_sound(cpu, "a", 2, &mut Scratch::default());
        assert!(!sound.is_empty() && sound.len().is_multiple_of(vits.hop()));
    }
}

/// Any name picks one of the entries.
fn picked<T>(entries: &BTreeMap<String, T>, name: &str) -> String {
    let index = name.bytes().fold(0, |index, byte| (index * 127 + usize::from(byte)) % entries.len());
    entries.keys().nth(index).unwrap().clone()
}
