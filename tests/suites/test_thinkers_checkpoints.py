"""Each thinker architecture against transformers, on tiny checkpoints that it saved; and what is refused at start."""

import json
import shutil
import subprocess
import tomllib

import pytest
import standin
from caller import BINARY, ROOT, text_of

CHECKPOINTS = ROOT / "tests/fixtures/checkpoints"
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151_936,
    "max_position_embeddings": 40_960,
    "num_experts": 128,
    "moe_intermediate_size": 768,
}


def test_logits_equal_those_of_transformers_on_the_cpu_and_on_a_gpu():
    assert standin.unit_tests("llama::checkpoints", standin.driver(memory_mb=10 << 10)) == 7


@pytest.mark.parametrize("name", ["llama3", "qwen2", "qwen3", "qwen3_moe", "smollm3"])
def test_a_served_reply_is_the_one_that_transformers_wrote(name, start_server, call):
    expected = json.loads((CHECKPOINTS / name / "expected.json").read_text())
    system, user = (message["content"] for message in expected["conversation"])
    server = start_server(
        f'[thinker]\nmodel = "{CHECKPOINTS / name}"\ncontext_tokens = 512\n[talker]\nenabled = false\n'
        '[compute]\ndevice = "cpu"\nweights = "f32"\n[hearing]\nmodel = "openai/whisper-tiny"'
    )
    caller = call(server, session={"instructions": system})
    reply = text_of(caller.ask(user, output_modalities=["text"], max_output_tokens=12))
    assert reply.strip() == expected["reply"].strip()


def test_the_checkpoint_sets_the_sampling_only_when_the_config_says_so(start_server, call, tmp_path):
    thinker = shutil.copytree(CHECKPOINTS / "qwen3", tmp_path / "thinker")
    (thinker / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 5}))
    for is_used, count in [("false", 1), ("true", 3)]:
        server = start_server(
            f'[thinker]\nmodel = "{thinker}"\ncontext_tokens = 512\nuse_generation_config = {is_used}\n'
            '[talker]\nenabled = false\n[compute]\ndevice = "cpu"\n[hearing]\nmodel = "openai/whisper-tiny"'
        )
        for asked, expected in [({}, count), ({"temperature": 0}, 1)]:
            replies = {text_of(call(server).ask("Hello.", max_output_tokens=16, **asked)) for _ in range(3)}
            assert len(replies) == expected


def refusal(tmp_path, thinker, profile="tiny", environment=None, weights="int8"):
    """The other stages' folders are empty, so a refusal of the thinker came before they were read."""
    settings = tomllib.loads((ROOT / f"configs/{profile}.toml").read_text())
    lines = {f"{table}.{key}": value for table, values in settings.items() for key, value in values.items()}
    lines |= {"thinker.model": str(thinker), "hearing.model": str(tmp_path), "talker.model": str(tmp_path)}
    lines |= {"compute.weights": weights} | ({} if environment else {"compute.device": "cpu"})
    (tmp_path / "serve.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in lines.items()))
    command = [BINARY, "serve", "--port", "0", "--config", tmp_path / "serve.toml"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=60)
    assert result.returncode == 1, result.stderr
    return result.stderr.splitlines()[-1]


def config_only(tmp_path, config):
    (tmp_path / "thinker").mkdir(exist_ok=True)
    (tmp_path / "thinker/config.json").write_text(json.dumps(config))
    return tmp_path / "thinker"


def test_a_model_that_does_not_fit_is_refused_from_its_config_alone(tmp_path):
    thinker, card = config_only(tmp_path, QWEN3_30B_A3B), standin.environment(memory_mb=24 << 10)
    assert refusal(tmp_path, thinker, "gpu", card).endswith(
        "it needs 32.3 GB of memory for its weights and one context, and GPU 0 has 25.8 GB free"
    )
    assert 'compute.weights = "int8" takes less' in refusal(tmp_path, thinker, "gpu", card, "f16")
    vast = config_only(tmp_path, QWEN3_30B_A3B | {"hidden_size": 1 << 16, "moe_intermediate_size": 1 << 16})
    assert "and this machine, within the process's limits, has" in refusal(tmp_path, vast)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "mamba"}, 'its model_type is "mamba", and a thinker must be'),
        ({"quantization_config": {"quant_method": "awq"}}, "it is quantised (awq)"),
    ],
)
def test_an_unknown_architecture_is_refused_from_its_config_alone(change, cause, tmp_path):
    assert cause in refusal(tmp_path, config_only(tmp_path, QWEN3_30B_A3B | change))


def test_a_missing_shard_is_named(tmp_path):
    thinker = shutil.copytree(CHECKPOINTS / "qwen3_moe", tmp_path / "thinker")
    (thinker / "model-00002-of-00003.safetensors").unlink()
    (tmp_path / "bench.toml").write_text(f'thinker.model = "{thinker}"\ncompute.device = "cpu"')
    command = [BINARY, "bench", "thinker", "--config", tmp_path / "bench.toml"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and "has no file model-00002-of-00003.safetensors" in result.stderr, result.stderr
