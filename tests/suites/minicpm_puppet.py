"""The tiny MiniCPM-o of tests/fixtures, with weights that are set to hold a conversation. Every layer still runs.

The encoders report a high tone and a bright picture, one head of attention says whether the context holds either, and
the thinker's head follows a table. In its loop:

    a unit that ends in a tone     "Hello there my fri", and the turn stays open
    any other, in an open turn     "end.", which ends the turn
    a bright picture in context    " Light.", as a whole turn

As an ordinary thinker it says what its prompt holds: "Nothing", "Bright", "Tone" or "Both".
"""

import json
import shutil

import numpy as np
from puppet import FIXTURES
from safetensors import deserialize
from safetensors.numpy import save_file

SOUND, TONE, LIGHT, HAS_TONE, HAS_LIGHT, ONE = range(6)


def set_encoders(weights):
    """Each encoder has a pair of columns with opposite signs, which its norms keep."""
    weights["apm.conv1.weight"][:2, 72, 1], weights["apm.conv1.bias"][:2] = [10, -10], [-8, 8]
    weights["apm.conv2.weight"][:2, :2, 1] = [[1, 0], [0, 1]]
    weights["audio_projection_layer.linear1.weight"][0, :2] = [1, -1]
    weights["audio_projection_layer.linear2.weight"][TONE, 0] = 32**-0.5
    weights["audio_projection_layer.linear2.bias"][[SOUND, ONE]] = 1

    weights["vpm.embeddings.patch_embedding.weight"][:2] = np.reshape([1, -1], (2, 1, 1, 1))
    weights["resampler.kv_proj.weight"][:2, :2] = weights["resampler.attn.out_proj.weight"][:2, :2] = np.eye(2)
    weights["resampler.attn.in_proj_weight"][512:514, :2] = np.eye(2)
    weights["resampler.ln_post.bias"][2] = 1
    weights["resampler.proj"][[0, 2], LIGHT], weights["resampler.proj"][2, ONE] = [128**-0.5 / 2, 0.5], 1


def write_minicpm(folder):
    shutil.copytree(FIXTURES / "minicpm-o", folder)
    shapes = {name: own["shape"] for name, own in deserialize((folder / "model.safetensors").read_bytes())}
    weights = {
        name: np.full(shape, len(shape) == 1 and name.endswith("weight"), np.float32) for name, shape in shapes.items()
    }
    set_encoders(weights)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"bad_token_ids": []}))

    # Every query sees all keys alike, so any trace of either is there in the mean.
    first = "llm.model.layers.0."
    weights[first + "self_attn.v_proj.weight"][[0, 1], [TONE, LIGHT]] = 1
    weights[first + "self_attn.o_proj.weight"][[HAS_TONE, HAS_LIGHT], [0, 1]] = 1e-2
    table, head = weights["llm.model.embed_tokens.weight"], weights["llm.lm_head.weight"]
    table[:, ONE] = 1
    chains = [
        ["Hello", "Ġthere", "Ġmy", "Ġfri", "<|chunk_eos|>"],
        ["<|tts_bos|>", "end", ".", "<|turn_eos|>", "<|listen|>"],
        ["ĠLight", "."],
        *([word, "<|im_end|>"] for word in ["Nothing", "Bright", "Tone", "Both"]),
    ]
    column = {token: index for index, token in enumerate(["Ċ", *sum(chains, [])], ONE + 1)}
    for token, index in column.items():
        table[ids[token], index] = 1
    for chain in chains:
        for last, token in zip(chain, chain[1:], strict=False):
            head[ids[token], column[last]] = 3e6
    head[ids["<|listen|>"], SOUND], head[ids["Hello"], TONE] = 10, 3e6
    head[ids["ĠLight"], [SOUND, ONE, HAS_LIGHT]] = 1e6, -1e6, 3e5
    # After the template's last token. Each kind of input that is there is worth more than the one that it costs.
    for word, columns in {
        "Nothing": [],
        "Bright": [HAS_LIGHT],
        "Tone": [HAS_TONE],
        "Both": [HAS_LIGHT, HAS_TONE],
    }.items():
        head[ids[word], [column["Ċ"], ONE]] = 1e6 + 40 - 10 * len(columns), -1e6
        head[ids[word], columns] = 3e5
    save_file(weights, folder / "model.safetensors")
    return folder
