"""Limits, long and many sessions, stopping, and what an operator sees."""

import base64
import os
import re
import resource
import shutil
import signal
import subprocess
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from caller import BINARY, ROOT, STORY, audio_of, of_type, text_of, turn
from pictures import CAT, encode, grey
from PIL import Image
from test_video import Chat
from watching import FOR_VANISHING, dial, frame, get, held, metrics, resident_mb, upgrade, vanish, wait_until_idle
from websockets.exceptions import ConnectionClosed, InvalidStatus

BLIND = "[sight]\nenabled = false\n"
TEXT = {"output_modalities": ["text"]}


def test_config_prints_what_serve_would_run_with_and_suggests_a_key(tmp_path):
    def config(*flags, **environment):
        return subprocess.run([BINARY, "config", *flags], capture_output=True, text=True, env=os.environ | environment)

    # Those that follow the device stand behind a mark, with a CPU's values.
    defaults = re.sub(r"(?m)^# (\w+ = )", r"\1", (ROOT / "configs/default.toml").read_text())
    assert tomllib.loads(config(CUDA_VISIBLE_DEVICES="").stdout) == tomllib.loads(defaults)
    printed = config("--config", ROOT / "configs/tiny.toml", "--port", "9", ANTIPHON_API_KEYS="sesame" * 3).stdout
    server = tomllib.loads(printed)["server"]
    assert (server["port"], server["max_talking"], server["api_keys"]) == (9, 64, ["(hidden)"])
    (tmp_path / "typo.toml").write_text("[server]\nmax_sesions = 1")
    refused = config("--config", tmp_path / "typo.toml")
    assert refused.returncode == 1 and refused.stderr.endswith("did you mean `max_sessions`?\n")


def test_the_server_takes_all_the_file_descriptors_that_it_may_have(start_server):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    server = start_server(BLIND, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard)))
    assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (hard, hard)


def test_depth_pixels_items_and_the_rate_of_events_are_limited_as_configured(start_server, call):
    limits = "[server]\nmax_json_depth = 8\nmax_events_per_s = 100\n[session]\nmax_pixels = 1000\nmax_items = 4"
    server = start_server(limits)
    caller, large, small = call(server, session=TEXT, max_queue=None), grey(0), encode(Image.new("L", (30, 30)))
    assert caller.update(metadata={"a": [[[[[]]]]]})
    caller.send("session.update", session={"metadata": {"a": [[[[[[]]]]]]}})
    assert "nested 8 deep" in caller.receive()["error"]["message"]

    shown = {"content": [{"type": "input_image", "image_url": f"data:image/png;base64,{large}"}]}
    caller.write("", item=shown)
    caller.send("response.create", response={"input": [shown]})
    caller.send("input_audio_buffer.append", video_frames=[large])
    assert all("32 by 32 pixels; it may have 1000" in caller.receive()["error"]["message"] for _ in range(3))
    caller.send("input_audio_buffer.append", video_frames=[small])
    assert caller.sync() == []
    with Chat(server) as chat:
        chat.send("video.frame", data=large)
        assert chat.until("error")[-1]["message"] == "Invalid image data"

    began = time.monotonic()
    for number in range(300):
        caller.write("a", item={"id": str(number)})
    for _ in range(300):
        caller.next("item.done")
    caller.sync()
    assert time.monotonic() - began > 1.9, "a second's worth may come at once, and no more"
    caller.send("conversation.item.retrieve", item_id="295")
    assert caller.receive()["error"]["code"] == "item_not_found"


def test_a_full_context_drops_old_turns_keeps_the_instructions_and_costs_what_is_new(start_server, call):
    server = start_server(BLIND + "[thinker]\ncontext_tokens = 256\ncache_tokens = 512")
    caller = call(server, session=TEXT | {"instructions": "The password is walrus."})
    neighbour = call(server, session=TEXT)
    neighbour.ask("Hello, my name is Peter.")
    usages = [caller.ask(f"Say the number {n}.", max_output_tokens=4)[-1]["response"]["usage"] for n in range(45)]
    sizes = [usage["input_tokens"] for usage in usages]
    unread = sorted(usage["input_tokens"] - usage["input_token_details"]["cached_tokens"] for usage in usages[20:])
    assert 200 < max(sizes) <= 256 and unread[len(unread) * 2 // 3] < 25, (sizes, unread)
    assert "walrus" in text_of(caller.ask("What is the password?")).lower()
    assert "Peter" in text_of(neighbour.ask("What is my name?"))


def test_sessions_share_steps_each_with_its_own_instructions_and_lateness_is_reported(start_server, call):
    server = start_server(BLIND + "[compute]\nthreads = 1")
    names = ["Peter", "Maria", "Oliver", "Sofia", "Daniel", "Hannah"]
    before = metrics(server)
    callers = [call(server, session={"instructions": f"Your name is {name}."}) for name in names]
    assert metrics(server)["sessions"] == metrics(server)["connections"] == len(names)
    with ThreadPoolExecutor(len(names)) as pool:
        answers = pool.map(lambda caller: text_of(caller.ask("What is your name?")), callers)
        said = [{name for name in names if name in answer} for answer in answers]
    # A model this small now and then makes a name up, but it must never have a neighbour's.
    assert all(found <= {own} for found, own in zip(said, names, strict=True)) and sum(map(len, said)) >= 4
    now = metrics(server)
    assert now["batch_size_sum thinker"] > 1.5 * now["batch_size_count thinker"] > 0
    assert now["latency_seconds_count first_audio"] == now["sessions_talking"] == len(names)
    assert all(now[f"step_seconds_sum {stage}"] > 0 for stage in ["thinker", "talker", "code2wav"])
    assert now["kv_pages sessions"] > 0 == before["kv_pages sessions"] == now["step_seconds_count hearing"]

    # One thread cannot read this much within the half second that a first sound is due in.
    callers[0].ask("Here is a list. " + "One more word. " * 400 + "What is your name?", max_output_tokens=2)
    assert metrics(server)["missed_deadlines_total thinker"] > now["missed_deadlines_total thinker"]


def test_callers_that_vanish_at_any_point_leave_nothing_behind(start_server, call):
    server = start_server(FOR_VANISHING)

    def answer():
        caller = call(server)
        caller.append(turn("spain"))
        events = caller.until("response.done")
        caller.socket.close()
        return text_of(events), audio_of(events)

    first, reached = answer(), vanish(server, 150, seed=1)
    assert len(reached) == 6 * 3, reached
    wait_until_idle(server)
    assert answer() == first
    assert not any(metrics(server)[f"worker_restarts_total {stage}"] for stage in ["hearing", "sight", "thinker"])


def test_audio_and_frames_are_released_once_they_are_used(start_server, call):
    server = start_server("")
    caller, second, picture = call(server, session={}), bytes(48_000), encode(CAT, quality=95)

    def after(seconds):
        for _ in range(seconds):
            caller.send("input_audio_buffer.append", audio=base64.b64encode(second).decode(), video_frames=[picture])
            assert caller.sync() == []
        while metrics(server)["jobs"]:
            time.sleep(0.1)
        return resident_mb(server)

    # Kept, these ten minutes would be 38 MB of samples and 30 MB of frames.
    early = after(60)
    assert after(600) - early < 15


def test_a_client_that_sends_as_fast_as_it_can_is_held_back_and_not_buffered(start_server):
    server = start_server(BLIND + "[session]\nmax_pending_input_bytes = 1_000_000")
    burst, before = 10 * frame("input_audio_buffer.append", audio="A" * 64_000), resident_mb(server)
    with dial(server) as connection:
        connection.sendall(upgrade("/v1/realtime"))
        for _ in range(150):
            connection.sendall(burst)
        assert resident_mb(server) - before < 30, "of the 96 MB that were sent"


def test_a_peer_that_reads_nothing_is_closed_with_a_logged_reason_and_never_waited_for(start_server, tmp_path):
    with (tmp_path / "log").open("w") as log:
        server = start_server(BLIND + "[session]\nmax_pending_output_bytes = 200_000", stderr=log)
    with dial(server) as polite:
        polite.sendall(upgrade("/v1/duplex") + frame("session.update", session={}) + frame("session.close"))
        # It never answers the close frame, and the server has long to go before its peer_timeout_s.
        polite.settimeout(20)
        assert b"session.closed" in b"".join(iter(lambda: polite.recv(1 << 16), b""))
    with dial(server) as stuck:
        stuck.sendall(upgrade("/v1/realtime") + frame("session.update", session={"instructions": "x" * 100_000}))
        stuck.sendall(400 * frame("session.update", session={}))
        while not metrics(server)["refusals_total slow_reader"]:
            time.sleep(0.1)
        while any(value for name, value in held(server).items() if name != "connections"):
            time.sleep(0.1)
        assert "left 200000 bytes of events unread" in (tmp_path / "log").read_text()
    wait_until_idle(server)


def closing(caller):
    """The last events, and the code of the close."""
    events = []
    with pytest.raises(ConnectionClosed) as closed:
        while True:
            events.append(caller.receive())
    return events, closed.value.rcvd.code


def test_sigterm_stops_admission_lets_replies_finish_and_closes_every_session(start_server, call):
    server = start_server("[server]\ndrain_s = 120\n[session]\nmax_reply_tokens = 16", dies=True)
    talking, idle = call(server, session={}, max_queue=None), call(server, session={})
    duplex = call(server, dialect="duplex", query="duplex=1&autostart=0", session={"model": "m"})
    unopened, chat = call(server, dialect="duplex", query="duplex=1&autostart=0"), Chat(server)
    client = openai.OpenAI(api_key="unused", base_url=f"{server.http}/v1", max_retries=0)
    messages = [{"role": "user", "content": STORY}]
    chat.sync()
    talking.write(STORY)
    talking.send("response.create")
    talking.next("response.created")
    stream = client.chat.completions.create(model="m", messages=messages, max_tokens=60, stream=True)
    server.process.terminate()

    assert closing(idle) == ([], 1001)
    probes = [get(server, f"/health/{probe}") for probe in ["ready", "live"]]
    assert [(probe.status_code, probe.json()["status"]) for probe in probes] == [(503, "draining"), (200, "draining")]
    (refusal,), code = closing(unopened)
    assert "shutting down" in refusal["error"]["message"] and refusal["error"]["retryable"] and code == 1013
    with pytest.raises(InvalidStatus, match="503"):
        call(server)
    with pytest.raises(openai.APIStatusError, match="503.*shutting down"):
        client.chat.completions.create(model="m", messages=messages)
    (last,), code = closing(duplex)
    assert (last["type"], last["reason"], code) == ("session.closed", "server_shutdown", 1001)
    with chat:
        assert "shutting down" in chat.until("error")[-1]["message"]

    assert list(stream)[-1].choices[0].finish_reason in ["stop", "length"]
    events, code = closing(talking)
    response = of_type(events, "response.done")[0]["response"]
    assert (response["usage"]["output_tokens"], code) == (16, 1001) and audio_of(events)
    assert server.process.wait(30) == 0


@pytest.mark.parametrize(("drain_s", "signals"), [(0, [signal.SIGTERM]), (600, [signal.SIGINT, signal.SIGINT])])
def test_the_deadline_or_a_second_signal_fails_what_is_left_properly(start_server, call, drain_s, signals):
    server = start_server(BLIND + f"[server]\ndrain_s = {drain_s}", dies=True)
    caller = call(server, session={"instructions": ""}, max_queue=None)
    caller.write("One more word. " * 300 + STORY)
    caller.send("response.create", response={"max_output_tokens": 400})
    caller.next("response.created")
    for sent in signals:
        server.process.send_signal(sent)
        time.sleep(0.1)
    events, code = closing(caller)
    error = events[-1]["response"]["status_details"]["error"]
    assert (error["code"], code) == ("resource_exhausted", 1001) and server.process.wait(30) == 0


def test_a_file_that_is_being_encoded_is_sent_before_the_server_stops(start_server, tmp_path):
    (tmp_path / "ffmpeg").write_text(f'#!/bin/sh\ntouch {tmp_path}/begun; sleep 4; exec {shutil.which("ffmpeg")} "$@"')
    (tmp_path / "ffmpeg").chmod(0o755)
    server = start_server(BLIND, dies=True, env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    client = openai.OpenAI(api_key="unused", base_url=f"{server.http}/v1", max_retries=0)
    with ThreadPoolExecutor() as pool:
        speech = pool.submit(client.audio.speech.create, model="m", voice="alloy", input="Hi.", response_format="flac")
        while not (tmp_path / "begun").exists() and not speech.done():
            time.sleep(0.05)
        server.process.terminate()
        assert speech.result().content.startswith(b"fLaC") and server.process.wait(30) == 0


def test_speech_on_request_does_not_raise_the_limit_on_talk(start_server):
    server = start_server(BLIND + "[server]\nmax_talking = 0")
    before = metrics(server)["talking_limit"]
    client = openai.OpenAI(api_key="unused", base_url=f"{server.http}/v1", max_retries=0)
    client.audio.speech.create(model="m", voice="alloy", input="A long day on the farm. " * 20, response_format="wav")
    assert metrics(server)["talking_limit"] == before
