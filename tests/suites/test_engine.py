"""The engine through the server: batches, deadlines, streams and random weights. No test here is timed."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import standin
from caller import BINARY, ROOT, SPEECH, STORY, audio_of, of_type, speech, text_of, turn, words
from pictures import CAT, encode
from watching import get, metrics, wait_until_idle

MANUAL = {"audio": {"input": {"turn_detection": None, "transcription": {}}}}
CAPITALS = {"france": "Paris", "italy": "Rome", "japan": "Tokyo", "spain": "Madrid"}


def ask_together(callers, names, **response):
    for caller, name in zip(callers, names, strict=True):
        caller.append(speech(name))
    for caller in callers:
        caller.send("input_audio_buffer.commit")
        caller.send("response.create", response=response)
    return [caller.until("response.done") for caller in callers]


def bench(*arguments):
    result = subprocess.run([BINARY, "bench", *map(str, arguments)], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "name",
    [
        "eight_in_a_batch_on_a_gpu",
        "each_encoders_batch_on_a_gpu",
        "a_batch_of_replies_on_a_gpu",
        "the_thinker_batches_on_a_gpu",
    ],
)
def test_on_a_gpu_a_batch_equals_its_members_and_takes_the_launches_and_waits_of_one(name):
    assert standin.unit_tests(name, standin.driver()) == 1


def test_callers_who_ask_together_share_steps_and_get_what_each_would_alone(start_server, call):
    server = start_server("[session]\nspeculate = false\n[sight]\nenabled = false")

    def answers(names):
        replies = ask_together([call(server, session=MANUAL) for _ in names], names)
        return [(text_of(events), audio_of(events)) for events in replies]

    alone = [answers([name])[0] for name in CAPITALS]
    assert all(capital in text for capital, (text, _) in zip(CAPITALS.values(), alone, strict=True))
    before = metrics(server)
    assert answers(2 * list(CAPITALS)) == 2 * alone
    grown = metrics(server) - before
    assert grown["batch_size_sum thinker"] > grown["batch_size_count thinker"]


def test_more_than_64_replies_are_spoken_at_once(start_server, call):
    server = start_server("[server]\nmax_talking = 256\n[sight]\nenabled = false")
    callers = [call(server, session=MANUAL) for _ in range(80)]
    for caller in callers:
        caller.write(STORY)
        caller.send("response.create", response={"max_output_tokens": 500})
    for caller in callers:
        caller.next("response.created")
    assert max(metrics(server)["jobs"] for _ in range(50)) > 64


def test_under_overload_every_response_ends_and_the_late_ones_can_be_retried(start_server, call):
    server = start_server("[server]\njob_timeout_s = 1\n[compute]\nthreads = 1\n[sight]\nenabled = false")
    callers = [call(server, session=MANUAL) for _ in range(24)]
    for number, caller in enumerate(callers):
        caller.write(f"Note {number}: " + "The rain fell on the hills all day. " * 60)
        caller.send("response.create")
    endings = []
    for caller in callers:
        while (event := caller.receive())["type"] != "response.done":
            pass
        endings.append(event["response"])
    errors = [ending["status_details"]["error"] for ending in endings if ending["status"] == "failed"]
    assert errors and all(error["code"] == "resource_exhausted" for error in errors), errors
    assert all("waited more than 1 s" in error["message"] for error in errors)
    for caller in callers:
        caller.socket.close()
    wait_until_idle(server)
    assert "Paris" in text_of(call(server).ask("What is the capital of France?"))


def test_bench_streams_counts_the_units_that_miss_their_period():
    def run(*flags):
        return json.loads(bench("streams", SPEECH / "france.flac", "--rounds", 2, "--json", *flags))

    kept_up, behind = run("--streams", 1, "--period-ms", 5000), run("--streams", 3, "--period-ms", 10)
    assert (kept_up["units"], kept_up["late_units"], behind["units"], behind["late_units"]) == (2, 0, 6, 6)


def config_only(folder, name):
    """A folder that holds nothing but the config.json of a model that the shared server has downloaded."""
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "huggingface"
    hub = Path(os.environ.get("HF_HUB_CACHE") or Path(home) / "hub")
    [source, *_] = hub.glob(f"models--{name.replace('/', '--')}/snapshots/*/config.json")
    folder.mkdir()
    (folder / "config.json").write_bytes(source.read_bytes())
    return folder


def assert_holds_a_conversation(caller):
    caller.write("", item={"content": [{"type": "input_image", "image_url": f"data:image/jpeg;base64,{encode(CAT)}"}]})
    caller.append(turn("france"))
    events = caller.until("response.done")
    [heard] = of_type(events, "transcription.completed")
    assert 3 <= len(words(heard["transcript"])) <= 12 and 30 <= len(words(text_of(events))) <= 50
    assert events[-1]["response"]["status"] == "completed"
    return len(audio_of(events)) / 48_000


def test_random_weights_need_only_configs_hold_a_conversation_and_say_what_they_are(
    server, start_server, call, tmp_path
):
    hearing = config_only(tmp_path / "hearing", "openai/whisper-base")
    thinker = config_only(tmp_path / "thinker", "HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    (tmp_path / "voices").mkdir()
    settings = f'hearing.model = "{hearing}"\nthinker.model = "{thinker}"\ntalker.model = "{tmp_path / "voices"}"\n'
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "none")}
    with (tmp_path / "log").open("w") as log:
        random = start_server(f"{settings}session.max_reply_tokens = 256", "--random-weights", env=offline, stderr=log)
    assert 8 < assert_holds_a_conversation(call(random, session={"audio": {"input": {"transcription": {}}}})) < 20
    assert "the weights are random" in (tmp_path / "log").read_text()
    assert get(random, "/v1/models").json()["data"][0]["id"] == f"{thinker} (random weights)"

    for url, is_random in [(random.url, True), (server.url, False)]:
        flags = [SPEECH / "france.flac", "--url", url]
        printed = bench("load", *flags, "--ramp", 0, "--seconds", 1, "--max-tokens", 8, "-o", tmp_path / "load")
        assert json.loads((tmp_path / "load.json").read_text())["random_weights"] == is_random
        for report in [printed, (tmp_path / "load.html").read_text(), bench("latency", *flags, "--turns", 1)]:
            assert ("has random weights" in report) == is_random

    (tmp_path / "bench.toml").write_text(settings)
    flags = ["--config", tmp_path / "bench.toml", "--rounds", 1, "--random-weights"]
    for command in [
        ["thinker", "--prompt", 8, "--reply", 2],
        ["hearing", SPEECH / "france.flac"],
        ["speech", "Hello."],
    ]:
        assert bench(*command, *flags).endswith(", with random weights\n")


def test_qwen3_omni_runs_on_random_weights_from_its_config_alone(server, start_server, call, tmp_path):
    config = json.loads((ROOT / "tests/fixtures/qwen3-omni/checkpoint/config.json").read_text())
    config["thinker_config"]["text_config"]["vocab_size"] = 8192
    (tmp_path / "config.json").write_text(json.dumps(config))
    hearing = config_only(tmp_path / "hearing", "openai/whisper-base")
    settings = f"""
        hearing.model = "{hearing}"
        sight.picture_tokens = 12
        session.max_reply_tokens = 256
        thinker = {{model = "{tmp_path}", context_tokens = 1024}}
        talker = {{model = "{tmp_path}", voices = ["ethan"]}}
    """
    random = start_server(settings, "--random-weights")
    assert assert_holds_a_conversation(call(random, session={"audio": {"input": {"transcription": {}}}})) > 0
