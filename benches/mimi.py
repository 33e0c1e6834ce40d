"""Mimi, streamed to its codes and back, beside Kyutai's `moshi` and `rustymimi` packages."""

import re
import time
from collections.abc import Callable
from statistics import median

import numpy as np
import rustymimi
import soundfile
import soxr
import torch
from harness import CONFIG, PEERS, ROOT, SERVER, THREADS, output, report
from huggingface_hub import hf_hub_download
from moshi.models import loaders
from safetensors.torch import load_file, save_file

RECORDING, FRAME, ROUNDS = ROOT / "tests/fixtures/speech/france.flac", 1920, 3
WEIGHTS = PEERS / "mimi/model.safetensors"
RENAMINGS = [
    (r"^decoder\.layers\.(2|5|8|11)\.conv", r"decoder.model.\1.convtr.convtr"),
    (r"^(..coder)\.layers\.(.*)\.conv", r"\1.model.\2.conv.conv"),
    (r"^downsample\.conv", "downsample.conv.conv.conv"),
    (r"^upsample\.conv", "upsample.convtr.convtr.convtr"),
    (r"semantic_residual_vector_quantizer", "rvq_first"),
    (r"acoustic_residual_vector_quantizer", "rvq_rest"),
    (r"layers\.(\d+)\.codebook", r"vq.layers.\1._codebook"),
    ("embed_sum", "embedding_sum"),
    ("initialized", "_initialized"),
    ("_transformer", "_transformer.transformer"),
    ("input_layernorm", "norm1"),
    ("post_attention_layernorm", "norm2"),
    ("mlp.fc", "linear"),
    ("self_attn_layer_scale", "layer_scale_1"),
    ("mlp_layer_scale", "layer_scale_2"),
    ("o_proj", "out_proj"),
]


def write_weights() -> None:
    """The published weights under Kyutai's names, which all three sides then read."""
    tensors = {}
    for name, tensor in load_file(hf_hub_download("kyutai/mimi", "model.safetensors")).items():
        for pattern, replacement in RENAMINGS:
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
    for layer in [name.removesuffix("q_proj.weight") for name in tensors if name.endswith("q_proj.weight")]:
        queries, keys, values = (tensors.pop(f"{layer}{part}_proj.weight") for part in "qkv")
        paired = [own.view(8, 2, 32, 512).transpose(1, 2).reshape(512, 512) for own in (queries, keys)]
        tensors[f"{layer}in_proj_weight"] = torch.cat([*paired, values])
    WEIGHTS.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, WEIGHTS)


def frame_ms(step: Callable[[np.ndarray], object], frames: np.ndarray) -> float:
    took = []
    for frame in frames:
        began = time.perf_counter()
        step(frame)
        took.append(1000 * (time.perf_counter() - began))
    return median(took[1:])


def rusty_ms(frames: np.ndarray) -> float:
    codec = rustymimi.Tokenizer(str(WEIGHTS))
    return frame_ms(lambda frame: codec.decode_step(codec.encode_step(frame)), frames)


@torch.no_grad()
def main() -> None:
    torch.set_num_threads(THREADS)
    write_weights()
    CONFIG.write_text(f'compute.threads = {THREADS}\ncompute.device = "cpu"')
    samples = soxr.resample(*soundfile.read(RECORDING, dtype="float32"), 24_000)
    mimi = loaders.get_mimi(WEIGHTS)
    for streams in [1, 8]:
        frames = samples[: len(samples) // FRAME * FRAME].reshape(-1, 1, 1, FRAME).repeat(streams, 1)
        command = [SERVER, "bench", "codec", RECORDING, "--model", WEIGHTS.parent, "--config", CONFIG, "--json"]
        times: dict[str, list[tuple[float, float]]] = {"moshi": [], "rustymimi": []}
        for _ in range(ROUNDS):
            ours = output(*command, "--streams", streams, "--rounds", 1)["frame_ms"]
            with mimi.streaming(streams):
                theirs = frame_ms(lambda own: mimi.decode(mimi.encode(torch.from_numpy(own))), frames)
            times["moshi"].append((ours, theirs))
            times["rustymimi"].append((ours, rusty_ms(frames)))
        for peer, pairs in times.items():
            report(f"ms for a frame of {streams}, both ways", peer, pairs)


main()
