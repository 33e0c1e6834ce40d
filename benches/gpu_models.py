"""The shapes of the models that `gpu.py` times, for when their weights are random."""

import gzip
import json
import math
import random
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import ROOT

Config = dict[str, Any]
OMNI = ROOT / "tests/fixtures/qwen3-omni"


def decoder(kind: str, width: int, hidden: int, layers: int, heads: tuple[int, int, int], vocabulary: int) -> Config:
    return {
        "model_type": kind,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        **dict(zip(["num_attention_heads", "num_key_value_heads", "head_dim"], heads, strict=True)),
        "vocab_size": vocabulary,
        "tie_word_embeddings": True,
    }


def dense_thinker(is_tiny: bool) -> Config:
    """Qwen3-4B."""
    if is_tiny:
        return decoder("qwen3", 64, 128, 2, (2, 1, 64), 8192)
    return decoder("qwen3", 2560, 9728, 36, (32, 8, 128), 151_936)


def parakeet(is_tiny: bool) -> Config:
    width, layers, channels, blank = (64, 1, 8, 1024) if is_tiny else (1024, 24, 256, 8192)
    encoder = {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": 1 if is_tiny else 8,
        "num_mel_bins": 128,
        "conv_kernel_size": 9,
        "subsampling_conv_channels": channels,
        "subsampling_factor": 8,
        "scale_input": False,
    }
    return {
        "model_type": "parakeet_tdt",
        "encoder_config": encoder,
        "vocab_size": blank + 1,
        "blank_token_id": blank,
        "durations": [0, 1, 2, 3, 4],
        "decoder_hidden_size": 64 if is_tiny else 640,
        "num_decoder_layers": 2,
        "max_symbols_per_step": 10,
    }


def folder_of(folder: Path, name: str, config: Config | None) -> str:
    """A checkpoint with only its config, as a TOML string."""
    (folder / name).mkdir(exist_ok=True)
    if config:
        (folder / name / "config.json").write_text(json.dumps(config))
    return json.dumps(str(folder / name), ensure_ascii=False)


def hearing(folder: Path, is_tiny: bool) -> str:
    return f'hearing.model = {folder_of(folder, "hearing", parakeet(is_tiny))}\nhearing.fallback_model = ""\n'


def thinker_alone(folder: Path, model: Config) -> str:
    return f"{hearing(folder, True)}talker.enabled = false\nthinker.model = {folder_of(folder, 'dense', model)}\n"


@dataclass
class Pipeline:
    name: str
    # The config that has its real weights.
    shipped: Path
    is_tiny: bool
    thinker: Config
    needs_gib: int
    first_sound_ms: int
    callers: int

    def write(self, folder: Path) -> str:
        """Gives a config for `--random-weights`. No caller has a camera, so no vision tower is loaded."""
        thinker = folder_of(folder, self.name, self.thinker)
        text = f"{hearing(folder, self.is_tiny)}sight.enabled = false\nthinker.model = {thinker}\n"
        text += "thinker.context_tokens = 1024\nsession.max_reply_tokens = 2\n" if self.is_tiny else ""
        if "talker_config" in self.thinker:
            return f'{text}talker.model = {thinker}\ntalker.voices = ["ethan"]\n'
        return f"{text}talker.model = {folder_of(folder, 'voices', None)}\n"


def pipelines(is_tiny: bool) -> tuple[Pipeline, Pipeline]:
    """The default models, and Qwen3-Omni."""
    if is_tiny:
        default, omni = dense_thinker(True), json.loads((OMNI / "checkpoint/config.json").read_text())
        omni["thinker_config"]["text_config"]["vocab_size"] = 8192
    else:
        default = decoder("llama", 960, 2560, 32, (15, 5, 64), 49_280)
        omni = json.loads(gzip.decompress((OMNI / "full-size.json.gz").read_bytes()))["config"]
    return (
        Pipeline("default", ROOT / "configs/default.toml", is_tiny, default, 0, 40, 1 if is_tiny else 512),
        Pipeline(
            "omni", ROOT / "configs/qwen3-omni.toml", is_tiny, omni, 0 if is_tiny else 48, 150, 1 if is_tiny else 32
        ),
    )


def voicechat(folder: Path, is_tiny: bool) -> str:
    """Gives a config for `--random-weights`. The sizes that a checkpoint leaves out are the published model's."""
    sections: Config = {"stt": {"model": {"pretrained_llm": "thinker"}}, "speech_generation": {"model": {}}}
    config, thinker = {"model": sections}, {"vocab_size": 131_072}
    if is_tiny:
        tiny = ROOT / "tests/fixtures/voicechat"
        config, thinker = (json.loads((tiny / name).read_text()) for name in ["config.json", "thinker/config.json"])
    model = folder_of(folder, "voicechat", config)
    folder_of(folder, "voicechat/thinker", thinker)
    return (
        f'{hearing(folder, True)}thinker.model = {model}\nthinker.context_tokens = 1600\nsession.instructions = "Hi."\n'
    )


def minicpm(folder: Path, is_tiny: bool, changes: Config | None = None) -> str:
    """Gives a config for `--random-weights`, with no voice."""
    config = json.loads(
        (ROOT / "tests/fixtures/minicpm-o" / ("config.json" if is_tiny else "full-size.json")).read_text()
    )
    model = folder_of(folder, "minicpm", config | {"vocab_size": max(8192, config["vocab_size"])} | (changes or {}))
    return f"{hearing(folder, True)}thinker.model = {model}\nthinker.context_tokens = 8192\ntalker.enabled = false\n"


def tensors(model: Config) -> dict[str, tuple[int, ...]]:
    """Of a Qwen3, by llama.cpp's names, with inputs first."""
    width, hidden, dim = model["hidden_size"], model["intermediate_size"], model["head_dim"]
    queries, keys = dim * model["num_attention_heads"], dim * model["num_key_value_heads"]
    layer: dict[str, tuple[int, ...]] = {
        **dict.fromkeys(["attn_norm", "ffn_norm"], (width,)),
        **dict.fromkeys(["attn_q_norm", "attn_k_norm"], (dim,)),
        **dict.fromkeys(["attn_k", "attn_v"], (width, keys)),
        **dict.fromkeys(["ffn_gate", "ffn_up"], (width, hidden)),
        "attn_q": (width, queries),
        "attn_output": (queries, width),
        "ffn_down": (hidden, width),
    }
    layers = {f"blk.{i}.{name}": shape for i in range(model["num_hidden_layers"]) for name, shape in layer.items()}
    return {"token_embd": (width, model["vocab_size"]), "output_norm": (width,), **layers}


def parameters(model: Config) -> int:
    return sum(map(math.prod, tensors(model).values()))


def step_bytes(model: Config, context: int) -> float:
    """That a decode step has to read: a byte for each weight and two for each 64, and the cache in f16."""
    cache = context * model["num_hidden_layers"] * 2 * model["num_key_value_heads"] * model["head_dim"] * 2
    return float(parameters(model) * (1 + 2 / 64) + cache)


def write_gguf(path: Path, model: Config) -> None:
    """Random weights in Q8_0, with no tokenizer. It is written here so that no package has to be installed."""
    u32, f32, string, alignment = 4, 6, 8, 32

    def text(value: str) -> bytes:
        return struct.pack("<Q", len(value)) + value.encode()

    counts = {
        "block_count": model["num_hidden_layers"],
        "context_length": 4096,
        "embedding_length": model["hidden_size"],
        "feed_forward_length": model["intermediate_size"],
        "attention.head_count": model["num_attention_heads"],
        "attention.head_count_kv": model["num_key_value_heads"],
        "attention.key_length": model["head_dim"],
        "attention.value_length": model["head_dim"],
        "vocab_size": model["vocab_size"],
    }
    fields = [text(f"qwen3.{key}") + struct.pack("<II", u32, value) for key, value in counts.items()]
    fields.append(text("qwen3.attention.layer_norm_rms_epsilon") + struct.pack("<If", f32, 1e-6))
    for key, value in {"general.architecture": "qwen3", "tokenizer.ggml.model": "none"}.items():
        fields.append(text(key) + struct.pack("<I", string) + text(value))

    # A block is a step in f16 and 32 bytes. Each tensor repeats a few of them, and a norm is all ones.
    rng = random.Random(1)
    blocks = b"".join(struct.pack("<e", 2e-4) + rng.randbytes(32) for _ in range(4093))
    entries, contents, offset = [], [], 0
    for name, shape in tensors(model).items():
        count = math.prod(shape)
        kind, size, unit = (0, 4 * count, struct.pack("<f", 1)) if len(shape) == 1 else (8, count // 32 * 34, blocks)
        entries.append(text(f"{name}.weight") + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset))
        contents.append((unit, size))
        offset += size + -size % alignment
    with path.open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQ", 3, len(entries), len(fields)) + b"".join(fields + entries))
        for unit, size in contents:
            file.write(bytes(-file.tell() % alignment))
            file.write((unit * (size // len(unit) + 1))[:size])
