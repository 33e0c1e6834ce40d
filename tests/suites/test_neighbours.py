"""No client holds up another. These tests are of order and outcomes; `benches/run neighbours` has the times."""

import base64
import io
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import soundfile
from caller import RATE, STORY, of_type, silence, speech, text_of, turn, words
from floods import Flooder, long_append, tiny_appends
from watching import metrics, resident_mb

MANUAL = {"audio": {"input": {"turn_detection": None}}}


def post(server, path, **options):
    return httpx.post(f"{server.http}/v1/{path}", trust_env=False, timeout=300, **options)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("flood", ["a long append", "changing rates"])
def test_neighbours_are_answered_while_dear_audio_is_converted(server, call, flood):
    # Connections are dealt out in turn to a thread for each core, so one of these shares the flooder's.
    neighbours = [call(session={}) for _ in os.sched_getaffinity(0)]
    flooder, rounds = Flooder(server), 0
    if flood == "a long append":
        flooding = flooder.start(long_append())
        wait_until(lambda: b"speech_started" in flooder.received)
    else:
        flooding = flooder.start(tiny_appends(range(190_001, 191_001)))
    while flooding.is_alive() and rounds < 30:
        for neighbour in neighbours:
            neighbour.send("input_audio_buffer.clear")
        for neighbour in neighbours:
            neighbour.next("input_audio_buffer.cleared")
        rounds += 1
    assert flooding.is_alive(), f"only {rounds} round trips were made meanwhile"
    flooding.join()
    flooder.close()


def test_a_socket_is_written_to_while_its_input_waits(start_server, call):
    # A chat's recording is heard as one job, and holds hearing's only place.
    # So the caller's turn is refused, and its later audio is left unread.
    server = start_server(
        "[hearing]\nmailbox = 1\n[session]\nmax_pending_input_bytes = 200_000\n[sight]\nenabled = false"
    )
    caller, file = call(server, session=MANUAL), io.BytesIO()
    soundfile.write(
        file, np.resize(np.concatenate([turn(name) for name in ["france", "italy"]]), 220 * RATE), RATE, format="WAV"
    )
    sound = {
        "type": "input_audio",
        "input_audio": {"data": base64.b64encode(file.getvalue()).decode(), "format": "wav"},
    }
    chat = {"model": "m", "messages": [{"role": "user", "content": [sound]}], "max_tokens": 1}
    with ThreadPoolExecutor() as pool:
        upload = pool.submit(post, server, "chat/completions", json=chat)
        wait_until(lambda: metrics(server)["jobs"] == 1)
        caller.write(STORY)
        caller.send("response.create")
        caller.append(speech("japan"))
        caller.send("input_audio_buffer.commit")
        sending = pool.submit(lambda: (caller.append(silence(20)), caller.send("input_audio_buffer.clear")))
        events = caller.until("response.done")
        assert of_type(events, "audio.delta") and not of_type(events, "cleared") and not upload.done()
        caller.next("input_audio_buffer.cleared")
    assert sending.result() and upload.result().status_code == 200


def test_a_client_that_asks_and_cancels_without_end_holds_up_no_other(server, call):
    fickle = call(session=MANUAL)
    for number in range(40):
        fickle.write(f"Note {number}: " + "The rain fell on the hills all day. " * 40)
    before, is_over = resident_mb(server), threading.Event()

    def ask_and_cancel():
        while not is_over.is_set():
            fickle.send("response.create")
            fickle.send("response.cancel")
            fickle.next("response.done")

    with ThreadPoolExecutor() as pool:
        asking = pool.submit(ask_and_cancel)
        try:
            wait_until(lambda: len(fickle.events) > 2000 or asking.done())
            assert "Paris" in text_of(call().ask("What is the capital of France?"))
            assert resident_mb(server) < before + 100
        finally:
            is_over.set()
    asking.result()


def test_a_caller_is_answered_before_eight_uploads_have_finished_and_they_all_finish(server, call):
    capitals, file = {"france": "Paris", "italy": "Rome", "japan": "Tokyo"}, io.BytesIO()
    questions = np.concatenate([np.append(turn(name), silence(4)) for name in capitals])
    soundfile.write(file, np.resize(questions, 55 * RATE), RATE, format="WAV")
    caller = call(session=MANUAL)
    with ThreadPoolExecutor(8) as pool:
        uploads = [pool.submit(post, server, "audio/transcriptions", files={"file": file.getvalue()}) for _ in range(8)]
        wait_until(lambda: metrics(server)["jobs"] >= 8 or any(upload.done() for upload in uploads))
        caller.append(speech("france"))
        caller.send("input_audio_buffer.commit")
        caller.send("response.create", response={"max_output_tokens": 12})
        events = caller.until("audio.delta")
        assert sum(upload.done() for upload in uploads) <= 2
        assert "Paris" in text_of(events + caller.until("response.done"))
    for upload in uploads:
        assert set(capitals) <= set(words(upload.result().raise_for_status().json()["text"]))


def test_long_prompts_for_short_answers_leave_the_talking_limit_within_a_fifth(start_server, call):
    server = start_server("[server]\nmax_talking = 0\n[sight]\nenabled = false")
    before = metrics(server)["talking_limit"]
    # Each begins differently, so that none is in the cache.
    prompts = (f"Note {number}: " + "The rain fell on the hills all day. " * 120 for number in range(6))
    for prompt in prompts:
        chat = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 1}
        post(server, "chat/completions", json=chat).raise_for_status()
        caller = call(server, session={"output_modalities": ["text"]})
        assert caller.ask(next(prompts), max_output_tokens=1)[-1]["response"]["usage"]["input_tokens"] > 1000
        caller.socket.close()
        wait_until(lambda: metrics(server)["sessions"] == 0)
    assert metrics(server)["talking_limit"] >= 0.8 * before > 0
