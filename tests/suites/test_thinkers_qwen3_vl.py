"""Qwen3-VL on the tiny random checkpoints that transformers saved.

Its words are nonsense, so a reply is judged by whether it is the very one that transformers wrote.
"""

import base64
import json
import shutil
import struct
import subprocess

import numpy as np
import pytest
import standin
from caller import BINARY, ROOT, text_of
from test_thinkers_checkpoints import QWEN3_30B_A3B, config_only, refusal

FIXTURES = ROOT / "tests/fixtures"


def settings(thinker):
    return (
        f'thinker = {{model = "{thinker}", context_tokens = 1024}}\ntalker.enabled = false\n'
        'compute = {device = "cpu", weights = "f32"}\nhearing.model = "openai/whisper-tiny"'
    )


def ask_about(caller, pictures, **options):
    for picture in pictures:
        url = "data:image/png;base64," + base64.b64encode((FIXTURES / picture).read_bytes()).decode()
        caller.write("", item={"content": [{"type": "input_image", "image_url": url}]})
    return caller.ask("What?", output_modalities=["text"], **options)


def as_transformers_5_saves_it(folder):
    """Turns each expert, whose weights have 16 bits, the other way round, and leaves the config as it is."""
    data = bytearray((folder / "model.safetensors").read_bytes())
    start = 8 + struct.unpack_from("<Q", data)[0]
    header, body = json.loads(data[8:start]), data[start:]
    fused = [entry for name, entry in header.items() if ".experts." in name]
    assert [entry["shape"] for entry in fused] == [[3, 128, 64], [3, 64, 256]]
    for entry in fused:
        place = slice(*entry["data_offsets"])
        turned = np.frombuffer(body[place], "<u2").reshape(entry["shape"]).transpose(0, 2, 1)
        entry["shape"], body[place] = turned.shape, turned.tobytes()
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + body)


def test_features_and_logits_equal_those_of_transformers_on_the_cpu_and_on_a_gpu():
    assert standin.unit_tests("qwen3_vl", standin.driver()) == 2


@pytest.mark.parametrize(("name", "is_resaved"), [("dense", False), ("moe", False), ("moe", True)])
def test_a_served_reply_about_pictures_is_the_one_that_transformers_wrote(
    name, is_resaved, start_server, call, tmp_path
):
    thinker = shutil.copytree(FIXTURES / "qwen3-vl" / name, tmp_path / "thinker")
    if is_resaved:
        as_transformers_5_saves_it(thinker)
    server = start_server(settings(thinker))
    for expected in json.loads((thinker / "expected.json").read_text()).values():
        events = ask_about(call(server, session={"instructions": "Hi."}), expected["pictures"], max_output_tokens=8)
        assert events[-1]["response"]["usage"]["input_tokens"] == expected["prompt_tokens"]
        assert text_of(events).strip() == expected["reply"].strip()


def test_it_sees_on_random_weights_from_its_config_alone(start_server, call, tmp_path):
    config = json.loads((FIXTURES / "qwen3-vl/moe/config.json").read_text())
    config["text_config"]["vocab_size"] = 8192
    server = start_server(settings(config_only(tmp_path, config)), "--random-weights")
    blind, seeing = (ask_about(call(server), pictures)[-1]["response"] for pictures in [[], ["qwen3-vl/wide.png"]])
    # Ten tokens by seven, and a mark at each end.
    assert seeing["usage"]["input_tokens"] - blind["usage"]["input_tokens"] == 72
    assert seeing["usage"]["output_tokens"] > 20


def test_pull_finds_its_files_and_names_one_that_is_missing(tmp_path):
    thinker = shutil.copytree(FIXTURES / "qwen3-vl/moe", tmp_path / "thinker")
    (tmp_path / "pull.toml").write_text(settings(thinker))
    command = [BINARY, "pull", "--config", tmp_path / "pull.toml"]
    assert f"{thinker} is ready" in subprocess.check_output(command, text=True, timeout=60)
    (thinker / "model.safetensors").unlink()
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and "has no file model.safetensors" in result.stderr, result.stderr


def test_the_full_size_model_is_refused_by_a_small_card_from_its_config_alone(tmp_path):
    vision = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "out_hidden_size": 2048, "num_heads": 16}
    vision |= {"patch_size": 16, "spatial_merge_size": 2, "deepstack_visual_indexes": [8, 16, 24]}
    config = {
        "model_type": "qwen3_vl_moe",
        "text_config": QWEN3_30B_A3B | {"rope_scaling": {"mrope_section": [24, 20, 20]}},
        "vision_config": vision | {"hidden_act": "gelu_pytorch_tanh"},
    }
    card = standin.environment(memory_mb=24 << 10)
    assert "it needs 33.7 GB of memory" in refusal(tmp_path, config_only(tmp_path, config), "qwen3-vl-gpu", card)
