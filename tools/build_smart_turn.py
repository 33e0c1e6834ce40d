"""Writes Smart Turn's weights for the binary, and what onnxruntime makes of them for the tests.

They have the names and the order that PyTorch uses. Daily's 8-bit values are rounded more coarsely, so that they
compress to 4.7 bits and the crate stays under 10 MB. That moves the answers half as much as the published model's own
rounding of its activations does, which is left out here.

Needs: pip install numpy onnx onnxruntime safetensors soundfile transformers zstandard
       pip install --no-deps pipecat-ai==1.19.0
"""

import json
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import soundfile
import zstandard
from safetensors.numpy import save
from transformers import WhisperFeatureExtractor

ROOT = Path(__file__).resolve().parents[1]
MODEL = "pipecat/audio/turn/smart_turn/data/smart-turn-v3.2-cpu.onnx"
WINDOW = 8 * 16_000
# In a large matrix, this many steps make up each output's root mean square.
STEPS, LARGE = 5, 140_000


def drop_rounding(graph: onnx.GraphProto) -> None:
    """Leaves the activations in f32. The engine rounds them in its own way."""
    rounded = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "QuantizeLinear"}
    for node in list(graph.node):
        if node.op_type == "QuantizeLinear":
            graph.node.remove(node)
        elif node.input[0] in rounded:
            node.CopyFrom(onnx.helper.make_node("Identity", [rounded[node.input[0]]], node.output))


def coarsen(graph: onnx.GraphProto) -> None:
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type != "DequantizeLinear" or node.input[0] not in stored:
            continue
        values, scales = (onnx.numpy_helper.to_array(stored[name]) for name in node.input[:2])
        if values.size >= LARGE and values.dtype == np.int8:
            axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 1)
            others = tuple(other for other in range(values.ndim) if other != axis)
            steps = np.maximum(np.sqrt(np.square(values, dtype=np.float32).mean(others, keepdims=True)) / STEPS, 1)
            coarse = [np.round(values / steps).astype(np.int8), scales * steps.ravel()]
            for name, array in zip(node.input, coarse, strict=False):
                stored[name].CopyFrom(onnx.numpy_helper.from_array(array, name))


def tensors(graph: onnx.GraphProto) -> dict[str, np.ndarray]:
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    found = {name: values for name, values in stored.items() if "inner." in name and name.endswith(("weight", "bias"))}
    makers = {node.output[0]: node for node in graph.node}
    readers = {name: node for node in graph.node for name in node.input}
    layer = ""
    for node in graph.node:
        if node.op_type == "LayerNormalization":
            layer = node.input[1].removesuffix(".self_attn_layer_norm.weight")
        if node.op_type not in ("Conv", "Gemm", "MatMul") or makers[node.input[1]].op_type != "DequantizeLinear":
            continue
        values, scales, zeros = (stored[name] for name in makers[node.input[1]].input)
        assert not zeros.any()
        if node.op_type == "MatMul":
            # Its weights have lost their name, and the bias that is added next has not. The keys have no bias.
            after = readers[node.output[0]]
            after = readers[after.output[0]] if after.op_type == "Identity" else after
            name = after.input[1].removesuffix(".bias") if after.op_type == "Add" else f"{layer}.self_attn.k_proj"
            values = values.T
        else:
            name = node.input[2].removesuffix(".bias")
            found[f"{name}.bias"] = (stored[f"{name}.bias_quantized"] * stored[f"{name}.bias_quantized_scale"]).ravel()
            found[f"{name}.bias"] = found[f"{name}.bias"].astype(np.float32)
        found |= {f"{name}.weight": values, f"{name}.weight.scale": scales.ravel()}
    return {name.removeprefix("inner."): np.ascontiguousarray(values) for name, values in found.items()}


def main() -> None:
    model = onnx.load(str(distribution("pipecat-ai").locate_file(MODEL)))
    drop_rounding(model.graph)
    coarsen(model.graph)
    weights, positions = tensors(model.graph), "encoder.embed_positions.weight"
    weights[positions] = weights[positions].astype(np.float16)
    (ROOT / "src/models/smart_turn/weights.safetensors.zst").write_bytes(zstandard.compress(save(weights), 19))
    del model.graph.value_info[:]
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session, answers = onnxruntime.InferenceSession(model.SerializeToString(), options), {}
    for name in ["france", "name", "number", "unfinished"]:
        samples = soundfile.read(ROOT / f"tests/fixtures/speech/{name}.flac", dtype="float32")[0]
        padded = np.pad(samples, (WINDOW - samples.size, 0))
        features = WhisperFeatureExtractor(chunk_length=8)(padded, sampling_rate=16_000, do_normalize=True)
        answers[name] = round(session.run(None, {"input_features": features.input_features})[0].item(), 4)
    (ROOT / "tests/fixtures/smart-turn.json").write_text(json.dumps(answers) + "\n")


if __name__ == "__main__":
    main()
