"""The CUDA backend, through the stand-in driver of tests/cuda.

With ANTIPHON_TEST_DRIVER=real, the tests that need nothing from the stand-in run on the machine's own GPU.
"""

import ctypes.util
import os
import re
import signal
import subprocess
import sys
from collections import Counter, defaultdict

import numpy as np
import pytest
import standin
from caller import BINARY, ROOT, audio_of, of_type, speech, text_of, unpcm
from standin import IS_REAL, driver

LARGEST_HALF = 65504


def run(environment, *arguments):
    return subprocess.run([BINARY, *arguments], capture_output=True, text=True, env=environment, timeout=900)


def logged(log, what):
    """The stand-in's lines of one kind, each as its GPU, its kernel and its amount."""
    lines = (line.split() for line in log.read_text().splitlines())
    return [(int(gpu), kernel, float(amount)) for kind, gpu, kernel, amount in lines if kind == what]


def test_the_embedded_kernels_are_what_the_sources_compile_to_with_no_spills():
    built = subprocess.run([sys.executable, ROOT / "kernels/build.py", "--check"], capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    assert re.findall(r"(sm_\d+).cubin: no spills", built.stdout) == ["sm_80", "sm_89", "sm_90"]
    assert BINARY.stat().st_size < 50e6


@pytest.mark.parametrize("build", ["plain"] if IS_REAL else standin.BUILDS)
def test_every_operation_and_architecture_matches_the_reference(build, tmp_path):
    log = tmp_path / "log"
    # With nowhere to download from, and nothing in the cache.
    environment = driver(build, log=log) | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    doctor = run(environment, "doctor", "--device", "cuda", *(["--time", "tiny"] if build == "plain" else []))
    assert doctor.returncode == 0 and "All checks passed" in doctor.stdout, doctor.stdout + doctor.stderr
    assert (build == "plain") == ("a decode step" in doctor.stdout)
    if not IS_REAL:
        unused = set(standin.kernels()) - {kernel for _, kernel, _ in logged(log, "launch")}
        assert unused == (set() if build == "plain" else {"probe_peak"}) and logged(log, "replay")


@pytest.mark.parametrize(
    ("kernel", "build", "symptom"),
    [
        *(("sound", build, None) for build in standin.BUILDS),
        ("missing_barrier", "plain", "nan"),
        ("missing_barrier", "race", "shared memory"),
        ("missing_warp_barrier", "race", "a race with a write to shared"),
        ("overwritten_while_read", "race", "a race with a (read of|write to) shared"),
        ("copy_not_awaited", "plain", "nan"),
        ("read_past_the_end", "plain", "nan"),
        ("read_past_the_end", "bounds", "a read out of bounds, in global"),
        ("write_past_the_end", "bounds", "a write out of bounds, in global"),
        ("shared_write_past_the_end", "bounds", "a write out of bounds, in shared"),
        ("misaligned_load", "bounds", "misaligned"),
        ("unwritten_shared", "race", "never written"),
        ("sum_across_blocks", "race", "a race with a write to global"),
        ("divergent_barrier", "plain", "diverge"),
    ],
)
def test_each_build_catches_its_kind_of_planted_bug(kernel, build, symptom):
    result = subprocess.run(
        [sys.executable, standin.__file__, kernel], capture_output=True, text=True, env=standin.environment(build)
    )
    if symptom:
        assert re.search(symptom, result.stdout + result.stderr), result.stdout + result.stderr
    else:
        assert list(map(float, result.stdout.split())) == [*range(63, -1, -1), *range(127, 63, -1)]


@pytest.mark.parametrize(
    ("settings", "device", "cause"),
    [
        *([] if ctypes.util.find_library("cuda") else [(None, "cuda", "not installed")]),
        ({"init": 34}, "cuda", "stub"),
        ({"devices": 0}, "cuda", "finds no GPU"),
        ({"capability": 75}, "cuda", "sm_80 or later"),
        ({"init": 803}, "cuda", "SYSTEM_DRIVER_MISMATCH"),
        ({"init": 999}, "cuda", "code 999"),
        ({}, "cuda:3", "no GPU 3"),
    ],
)
def test_no_usable_gpu_is_one_line_and_auto_says_why_it_took_the_cpu(settings, device, cause, tmp_path):
    environment = dict(os.environ) if settings is None else standin.environment(**settings)
    refused = run(environment, "serve", "--port", "0", "--device", device)
    assert refused.returncode == 1 and len(refused.stderr.splitlines()) == 1 and cause in refused.stderr, refused.stderr
    if device == "cuda":
        (tmp_path / "config.toml").write_text('hearing.model = "no model"')
        chosen = run(environment, "serve", "--port", "0", "--config", tmp_path / "config.toml").stderr
        assert re.search(f"computing on the CPU .* because .*{cause}", chosen), chosen


@pytest.mark.parametrize("capability", [80, 86, 89, 90, 120])
def test_auto_takes_any_gpu_from_sm_80_and_names_one_that_is_too_small(capability):
    log = run(
        standin.environment(capability=capability, memory_mb=8),
        "serve",
        "--port",
        "0",
        "--config",
        ROOT / "configs/tiny.toml",
    )
    assert f"computing on cuda:0, Stand-in (CPU emulation) (sm_{capability})" in log.stderr
    assert log.returncode == 1 and log.stderr.endswith("GPU 0 has 8 MB free\n"), log.stderr


def test_running_out_of_memory_while_loading_is_one_line(tmp_path):
    (tmp_path / "full").touch()
    log = run(
        standin.environment(full=tmp_path / "full"), "serve", "--port", "0", "--config", ROOT / "configs/tiny.toml"
    )
    assert log.returncode == 1 and log.stderr.endswith("GPU 0 is out of memory\n"), log.stderr


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_server_that_is_stopped_while_it_loads_exits_cleanly(stop):
    command = [BINARY, "serve", "--port", "0", "--device", "cuda", "--config", ROOT / "configs/tiny.toml"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=driver()) as server:
        assert any("computing on cuda:0" in line for line in server.stderr)
        server.send_signal(stop)
        assert server.wait(60) == 0, server.stderr.read()


def test_real_weights_in_f16_stay_in_range_and_agree_with_f32(tmp_path):
    assert standin.unit_tests("on_cuda", driver(log=tmp_path / "log")) == 4
    if not IS_REAL:
        largest = defaultdict(float)
        for _, kernel, size in logged(tmp_path / "log", "rounded"):
            largest[kernel] = max(largest[kernel], size)
        print("the largest value that each kernel rounded to f16:", dict(largest))
        assert {"stage_rows", "store_kv_64", "flash_64"} <= set(largest) and max(largest.values()) < LARGEST_HALF / 2


def test_eight_utterances_take_parakeet_the_launches_of_one():
    assert standin.unit_tests("parakeet::tests::a_batch_on_a_gpu", driver()) == 1


@pytest.mark.slow
def test_parakeets_real_weights_agree_with_transformers():
    assert standin.unit_tests("parakeet::tests::real_weights", driver()) == 1


def test_a_spoken_turn_agrees_with_the_cpu_and_faults_fail_responses(start_server, call, tmp_path, monkeypatch):
    monkeypatch.setattr("caller.PATIENCE", 600)
    settings = "[session]\nmax_reply_tokens = 8\n[hearing]\nmin_window_s = 5\n[sight]\nenabled = false\n"
    settings += '[talker]\nvoices = ["en_US-ljspeech-medium"]\n[thinker]\ncache_tokens = 0\n'

    def spoken_turn(server):
        caller = call(server, session={"audio": {"input": {"turn_detection": None, "transcription": {}}}})
        caller.append(speech("france"))
        caller.send("input_audio_buffer.commit")
        caller.send("response.create")
        events = caller.until("response.done")
        return of_type(events, "transcription.completed")[0]["transcript"], text_of(events), unpcm(audio_of(events))

    def written_turn(text="Hello."):
        return caller.ask(
            text, output_modalities=["text"], max_output_tokens=3, conversation="none", input=[{"content": text}]
        )[-1]["response"]

    # The GPU multiplies int8 weights by exact inputs, so f32 is the nearer of the CPU's two precisions.
    *expected_words, expected = spoken_turn(start_server(settings + '[compute]\ndevice = "cpu"\nweights = "f32"'))
    log, full, fault = (tmp_path / name for name in ["log", "full", "fault"])
    environment = driver(devices=2, memory_mb=700, log=log, full=full, fault=fault)
    settings += "" if IS_REAL else "gpus = [1]"
    server = start_server(settings, "--device", "cuda", env=environment, stderr=subprocess.PIPE, dies=not IS_REAL)
    *words, audio = spoken_turn(server)
    assert words == expected_words and "Paris" in words[1]
    assert len(audio) == len(expected) and 10 * np.log10(np.sum(expected**2) / np.sum((audio - expected) ** 2)) > 25
    if IS_REAL:
        return

    # The thinker is on its own GPU, with a cache that fills most of it. Its decode steps are replayed graphs.
    assert 0.7 < sum(size for gpu, _, size in logged(log, "allocate") if gpu == 1) / (700 << 20) < 0.95
    caller = call(server)
    written_turn()
    before = Counter({what: len(logged(log, what)) for what in ["allocate", "graph", "replay"]})
    assert written_turn("Hi.")["status"] == "incomplete"
    assert Counter({what: len(logged(log, what)) for what in before}) - before == {"replay": 2}

    full.touch()
    failed = written_turn("Say a little more. " * 20)
    assert failed["status_details"]["error"]["message"] == "GPU 1 is out of memory"
    full.unlink()
    assert written_turn()["status"] != "failed"

    fault.touch()
    assert "ILLEGAL_ADDRESS" in written_turn()["status_details"]["error"]["message"]
    assert server.process.wait(30) == 1
    assert server.process.stderr.read().splitlines()[-1].startswith("error: GPU 1 failed with")
