"""The CUDA backend, through the stand-in driver of tests/cuda.

With ANTIPHON_TEST_DRIVER=real, the tests that need nothing from the stand-in run on the machine's own GPU.
"""

import ctypes.util
import os
import re
import signal
import subprocess
import sys
import tomllib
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
    assert re.findall(r"(sm_\d+).cubin: no spills", built.stdout) == ["sm_80", "sm_90"]
    assert BINARY.stat().st_size < 50e6


@pytest.mark.parametrize("build", ["plain"] if IS_REAL else standin.BUILDS)
def test_every_operation_and_architecture_matches_the_reference(build, tmp_path):
    log = tmp_path / "log"
    # With nowhere to download from, and nothing in the cache.
    environment = driver(build, log=log) | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    doctor = run(environment, "doctor", "--device", "cuda")
    assert doctor.returncode == 0 and "All checks passed" in doctor.stdout, doctor.stdout + doctor.stderr
    if not IS_REAL:
        used = {kernel for _, kernel, _ in logged(log, "launch") + logged(log, "node")}
        assert set(standin.kernels()) - used == {"probe_peak"} and logged(log, "early") and logged(log, "change")
        # Only the bounds build counts them. No product or attention has any, in its main loop or outside it.
        conflicted = {kernel for _, kernel, _ in logged(log, "conflicts")}
        assert conflicted == ({"probe_wrappers", "route_rows"} if build == "bounds" else set())


@pytest.mark.parametrize("card", [{"capability": 80}, {"capability": 120}, {"version": 12020}])
def test_other_cards_and_older_drivers_have_graphs_that_start_no_kernel_early(card, tmp_path):
    log = tmp_path / "log"
    assert standin.unit_tests("a_decode_step_is_one_graph", standin.environment(log=log, **card)) == 1
    has_wgmma = any(kernel.startswith("wgmma") for _, kernel, _ in logged(log, "node"))
    assert logged(log, "replay") and not logged(log, "early") and has_wgmma == ("version" in card)


def test_the_default_thinkers_decode_step_is_one_graph_whose_every_gemv_fills_an_h100(tmp_path):
    log, config = tmp_path / "log", tmp_path / "config.toml"
    config.write_text('compute.device = "cuda"\nthinker.cache_tokens = 4096')
    flags = ["--config", config, "--prompt", "1", "--reply", "2", "--rounds", "1"]
    done = run(standin.environment(processors=132, log=log), "bench", "thinker", *flags)
    assert done.returncode == 0, done.stderr
    steps = [step.splitlines() for step in log.read_text().split("wait 0 - 0\n") if "replay" in step]
    last = Counter(line.split()[0] for line in steps[-1])
    # Five for each layer. The others embed, take the last rows, make the logits, upload the rules and sample.
    assert (last["replay"], last["node"], last["launch"]) == (1, 5 * 32 + 5, 0)
    blocks = [int(line.split()[3]) for line in steps[-1] if line.startswith("node 0 gemv")]
    assert len(blocks) == 4 * 32 + 1 and min(blocks) >= 132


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
        ("never_waits", "plain", "without waiting"),
        ("write_before_the_wait", "race", "a race with the kernel before"),
        ("sound_reduction", "race", r"^0\.0 1\.0 [12]\.0 3\.0"),
        ("part_written_after_its_ticket", "race", "a race with a write to global"),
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


@pytest.mark.parametrize(("kernel", "count"), [("sound", 0), ("two_way_conflict", 4), ("unswizzled_matrices", 112)])
def test_the_bounds_build_counts_bank_conflicts(kernel, count, tmp_path):
    environment = standin.environment("bounds", log=tmp_path / "log")
    subprocess.run([sys.executable, standin.__file__, kernel], check=True, capture_output=True, env=environment)
    assert sum(amount for _, _, amount in logged(tmp_path / "log", "conflicts")) == count


def test_a_stub_on_the_library_path_does_not_hide_the_driver(tmp_path):
    # Like the toolkit's, it has the driver's own name inside it.
    compiler = ["g++", "-shared", "-xc++", "-", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so"]
    subprocess.run(compiler, input=b'extern "C" int cuInit(unsigned) { return 34; }', check=True)
    # An installed driver may have no other name.
    (tmp_path / "driver").mkdir()
    (tmp_path / "driver/libcuda.so.1").symlink_to(standin.build("plain") / "libcuda.so")
    environment = standin.environment(memory_mb=8) | {"LD_LIBRARY_PATH": f"{tmp_path}:{tmp_path / 'driver'}"}
    served = run(environment, "serve", "--port", "0", "--config", ROOT / "configs/tiny.toml")
    assert served.stderr.count("computing on") == 1 and "computing on cuda:0, Stand-in" in served.stderr
    doctor = run(environment, "doctor", "--device", "cuda:1")
    assert doctor.stdout.count("Antiphon") == 1 and "the driver finds 1" in doctor.stderr


def test_the_defaults_follow_the_card_and_what_a_config_sets_stays(tmp_path):
    def settings(*flags):
        printed = tomllib.loads(run(standin.environment(processors=132, memory_mb=81_000), "config", *flags).stdout)
        return printed["thinker"]["batch"], printed["thinker"]["prefill_chunk"], printed["server"]["max_sessions"]

    (tmp_path / "own.toml").write_text("thinker.batch = 16")
    assert settings() == (512, 1024, 2048) and settings("--device", "cpu") == (16, 64, 256)
    assert settings("--config", tmp_path / "own.toml") == (16, 1024, 2048)


@pytest.mark.parametrize("weights", ["bf16", "true-f32"])
@pytest.mark.slow
def test_a_thinker_in_bf16_or_true_f32_answers_as_on_the_cpu(weights, start_server, call, tmp_path, monkeypatch):
    monkeypatch.setattr("caller.PATIENCE", 600)
    settings = f"""
        compute.weights = "{weights}"
        session.instructions = ""
        hearing = {{model = "openai/whisper-tiny", min_window_s = 1}}
        talker.enabled = false
        thinker = {{model = "HuggingFaceTB/SmolLM2-135M-Instruct", cache_tokens = 4096}}
    """

    def answer(device, **options):
        caller = call(start_server(settings, "--device", device, **options))
        return text_of(caller.ask("What is the capital of France?", output_modalities=["text"], max_output_tokens=7))

    assert "Paris" in (expected := answer("cpu")) and answer("cuda", env=driver(log=tmp_path / "log")) == expected
    if not IS_REAL:
        formats = {kernel.split("_")[1] for _, kernel, _ in logged(tmp_path / "log", "node") if kernel[:3] == "gem"}
        assert formats == {"f32"} if weights == "true-f32" else "bf16" in formats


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
    assert standin.unit_tests("models::on_cuda", driver(log=tmp_path / "log")) == 6
    if not IS_REAL:
        largest = defaultdict(float)
        for _, kernel, size in logged(tmp_path / "log", "rounded"):
            largest[kernel] = max(largest[kernel], size)
        print("the largest value that each kernel rounded to f16:", dict(largest))
        assert {"stage_rows", "store_kv", "flash_64", "decode_64", "gemv_f16_8x64"} <= set(largest) and max(
            largest.values()
        ) < LARGEST_HALF / 2


def test_graphs_uploads_and_loading_are_right_at_their_limits():
    assert standin.unit_tests("compute::cuda::tests", driver()) == 6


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
