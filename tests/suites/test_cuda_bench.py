"""`benches/run gpu`, with tiny models under the stand-in driver. No figure that it prints here means anything."""

import os
import re
import subprocess
import sys

import pytest
import standin
from caller import BINARY, ROOT, speech

sys.path.append(str(ROOT / "benches"))
import gpu  # noqa: E402
import gpu_models  # noqa: E402


def bench(tmp_path, *flags, **settings):
    """With the stand-in as the driver and as cuBLAS, and with no model in the cache."""
    environment = standin.environment(**settings)
    for name in ["libcuda.so.1", "libcublas.so.13"]:
        (tmp_path / name).symlink_to(standin.build("plain") / "libcuda.so")
    environment["LD_LIBRARY_PATH"] += f":{tmp_path}"
    environment |= {"ANTIPHON_BINARY": str(BINARY), "HF_HOME": str(tmp_path / "none")}
    return subprocess.run([ROOT / "benches/run", "gpu", *flags], capture_output=True, text=True, env=environment)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_it_checks_the_kernels_and_then_prints_every_figure(tmp_path):
    done = bench(tmp_path, "--tiny", "--seconds", "1150")
    assert done.returncode == 0, done.stdout + done.stderr
    kernels, thinker, duplex, minicpm, *pipelines = done.stdout.split("\n## ")[1:]
    assert "Stand-in (CPU emulation)" in kernels and "All checks passed" in kernels and "a decode step" in kernels
    assert re.search(r"GEMV 1 x .*, int8 .*% of memory", kernels)
    assert re.findall(r"GEMM 64 x 64 x 64, (\w+) +\d+% of cuBLAS", kernels) == ["int8", "f16", "bf16"]
    assert re.search(r"Decode at batch 1: [\d.]+ tokens/s, \d+% of copy bandwidth", thinker)
    assert re.search(r"2 sessions of 1 s\nA frame takes [\d.]+ ms.*\nLate frames: \d+ of 26", duplex)
    assert re.search(r"2 sessions of 1 s\nA unit takes [\d.]+ ms.*\nLate units: \d+ of 2", minicpm)
    for pipeline, target in zip(pipelines, [40, 150], strict=True):
        assert re.search(rf"Random weights.*\nCommit to first sound: \d+ ms.*{target}\)\n1 callers: ", pipeline)
        assert re.search(r"Callers held: \d", pipeline)


@pytest.mark.slow
def test_a_wrong_kernel_is_named_and_nothing_is_timed(tmp_path):
    done = bench(tmp_path, "--tiny", wrong_wgmma=1)
    wrong = re.findall(r"(?m)(\w+: [\w ]+?)  +\d.*WRONG", done.stdout)
    assert done.returncode == 1 and "## The thinker" not in done.stdout
    # Every other check passes, since a wgmma that is wrong is not chosen.
    assert wrong == ["kernel: WGMMA 128 x 128", "kernel: WGMMA 128 x 256"], done.stdout


def test_it_ends_when_its_time_is_up(tmp_path):
    done = bench(tmp_path, "--seconds", "1")
    assert done.returncode == 1 and "doctor ran out of time" in done.stdout


@pytest.mark.parametrize(
    ("capacity", "found"), [(0, (0, 128)), (300, (256, 384)), (600, (512, 768)), (5000, (2048, None))]
)
def test_the_search_for_callers_starts_at_the_target(capacity, found):
    assert gpu.search(512, lambda callers: callers <= capacity) == found


def test_the_search_claims_only_what_it_had_time_for():
    assert gpu.search(32, lambda callers: callers == 32 or None) == (32, None)


def test_its_full_size_models_are_those_that_it_names(start_server, call, tmp_path):
    assert round(gpu_models.parameters(gpu_models.dense_thinker(False)), -7) == 4_020_000_000
    default, _ = gpu_models.pipelines(False)
    caller = call(start_server(default.write(tmp_path), "--random-weights", "--device", "cpu"))
    caller.append(speech("france"))
    caller.send("input_audio_buffer.commit")
    caller.send("response.create")
    assert caller.next("audio.delta")["delta"]


@pytest.mark.slow
def test_llama_cpp_loads_its_random_weights_and_is_reported_as_the_build_that_it_is(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", f"{ROOT / 'target/llama-env/bin'}:{os.environ['PATH']}")
    own = gpu.Bench(tmp_path, "cpu", True, 300)
    own.bytes_per_s = 1e10
    assert own.part("The thinker", 1, own.thinker)
    assert re.search(r"Decode in llama.cpp's (CPU|BLAS).* build, Q8_0: [\d.]+ tokens/s; ratio", capsys.readouterr().out)
