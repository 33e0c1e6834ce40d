"""The tiny VoiceChat of tests/fixtures, with weights that are set to hold a conversation. Every layer still runs.

The encoder reports whether there is sound, and whether it is high. The heads then follow a table:

    sound, and then quiet    "Hello there my friend how are you today", over 25 frames
    sound during a reply     the reply ends
    a high tone              a call of get_weather
    the end of a result      "Sunny again"
"""

import json
import shutil

import numpy as np
from caller import ROOT
from safetensors.numpy import load_file, save_file

FIXTURES = ROOT / "tests/fixtures"
WORDS = ["Hello", "Ġthere", "Ġmy", "Ġfriend", "Ġhow", "Ġare", "Ġyou", "Ġtoday"]
CALL = ['[{"name":"get_weather",', '"arguments":{"city":"Paris"}}]']
REPLY = "Hello there my friend how are you today"
PAD, HEARING, OPEN, CLOSE = (f"<SPECIAL_{token}>" for token in [12, 11, 20, 21])
# Silent tokens that draw the reply out.
PAUSES = [f"<SPECIAL_{token}>" for token in [*range(3, 11), *range(13, 20)]]
LOUD, HIGH, ONE = 0, 1, 2


def set_encoder(weights):
    """Columns 0 and 1 become +1 and -1 times loudness, and 2 and 3 the same for height. Norms keep their signs."""
    prefix = "stt_model.perception."
    own = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
    for name, value in own.items():
        if "pre_encode" in name or "proj." in name or name.endswith("bias") or "linear2" in name:
            value[...] = 0
        elif "linear_out" in name or "pointwise_conv2" in name:
            value[...] = 0
        elif "norm_out" in name:
            value[...] = 1
    first = "encoder.pre_encode."
    # Two channels pass on the bands that are above a threshold: a low one for any sound, and a high one for the tone.
    own[first + "conv.0.weight"][:2, 0, 2, 2], own[first + "conv.0.bias"][0] = 1, 6
    own[first + "conv.2.weight"][:2, 0, 2, 1] = own[first + "conv.5.weight"][:2, 0, :, 1:] = 1
    for pointwise in [3, 6]:
        own[first + f"conv.{pointwise}.weight"][:2, :2, 0, 0] = np.eye(2)
    # Each channel has four bins left, of which the last is at 6 kHz.
    own[first + "out.weight"][:2, 1:3], own[first + "out.weight"][2:4, 7] = [[1], [-1]], [1, -1]
    own["proj.weight"][LOUD, [0, 2]] = own["proj.weight"][HIGH, 2] = 12**-0.5
    own["proj.bias"][ONE] = 1


def write_voicechat(folder):
    shutil.copytree(FIXTURES / "voicechat", folder)
    weights = {name: value.copy() for name, value in load_file(folder / "model.safetensors").items()}
    ids = json.loads((folder / "thinker/tokenizer.json").read_text())["model"]["vocab"]
    thinker = folder / "thinker/config.json"
    thinker.write_text(json.dumps(json.loads(thinker.read_text()) | {"time_step_limit": [0.0, float("inf")]}))
    set_encoder(weights)
    for name, value in weights.items():
        if name.startswith("stt_model.llm") and name.endswith(("out_proj.weight", "o_proj.weight", "down_proj.weight")):
            value /= 256
    weights["stt_model.llm.norm_f.weight"][...] = 1
    table, text, function = (
        weights[f"stt_model.{name}.weight"] for name in ["embed_tokens", "lm_head", "function_head"]
    )
    table[...] = text[...] = function[...] = 0
    reply = ["<s>", *WORDS[:4], *PAUSES, *WORDS[4:], "</s>"]
    answer, call = [">", "Sunny", "Ġagain", "</s>"], [OPEN, *CALL, CLOSE]
    column = {token: index for index, token in enumerate(dict.fromkeys([HEARING, *reply, *answer, *call]), ONE + 1)}
    for token, index in column.items():
        table[ids[token], index] = 1
    for head, tokens in [(text, reply), (text, answer), (function, call)]:
        for last, token in zip(tokens, tokens[1:], strict=False):
            head[ids[token], column[last]] = 10
    text[ids[PAD], ONE] = function[ids[PAD], ONE] = 1
    text[ids[HEARING], [LOUD, HIGH]] = 6, -20
    text[ids["<s>"], column[HEARING]] = 3
    text[ids["</s>"], [ONE, LOUD, *map(column.get, reply[:-1])]] += [-5, 8, *[10] * (len(reply) - 1)]
    text[ids["</s>"], column["Ġagain"]] += 10
    text[ids["</s>"], column[reply[-2]]] = 20
    function[ids[OPEN], HIGH] = 4
    # The transcriber writes nothing, so the recogniser does.
    weights["stt_model.rnnt_joint.joint_net.2.bias"][-1] = 100
    save_file(weights, folder / "model.safetensors")
    return folder


def write_kyutai(folder, name):
    """One of the random checkpoints of Moshi's family."""
    shutil.copytree(FIXTURES / "moshi", folder)
    shutil.copy(folder / f"{name}.json", folder / "config.json")
    return folder


def tone(seconds, hertz=430, rate=24_000):
    time = np.arange(round(seconds * rate)) / rate
    fade = np.minimum(1, np.minimum(time, seconds - time) / 0.02)
    return (0.3 * fade * np.sin(2 * np.pi * hertz * time)).astype(np.float32)
