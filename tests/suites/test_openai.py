"""OpenAI's Realtime API, GA and beta."""

import base64
import json
import subprocess
import sys
import time
import wave
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from caller import RATE, ROOT, STORY, TYPES, audio_of, ffmpeg, of_type, pcm, speech, text_of, transcribe, turn, words
from openai import OpenAI

MANUAL = {"audio": {"input": {"turn_detection": None}}}
CAPITALS = {"france": "Paris", "italy": "Rome", "japan": "Tokyo", "spain": "Madrid"}


def sdk(server):
    return OpenAI(
        api_key="unused", base_url=f"http://{server.address}/v1", websocket_base_url=f"ws://{server.address}/v1"
    )


def sdk_turn(connection, name, dialect="ga"):
    connection.input_audio_buffer.append(audio=base64.b64encode(pcm(turn(name))).decode())
    events = []
    while not of_type(events, ("response.done", "error")):
        events.append(json.loads(connection.recv_bytes()))
        TYPES[dialect].validate_python(events[-1])
    assert events[-1]["response"]["status"] in ("completed", "incomplete")
    return events


def test_the_sdk_asks_aloud_and_hears_the_answer(server):
    with sdk(server).realtime.connect(model="any name") as connection:
        transcription = {"input": {"transcription": {"model": "whisper-1"}}, "output": {"voice": "marin"}}
        connection.session.update(session={"type": "realtime", "audio": transcription})
        events = sdk_turn(connection, "france")
    assert words(of_type(events, "transcription.completed")[0]["transcript"]) == words("What is the capital of France?")
    assert "Paris" in text_of(events) and "Paris" in transcribe(server, audio_of(events))
    assert of_type(events, "transcript.done")[0]["transcript"] == text_of(events)
    assert list(dict.fromkeys(event["type"] for event in events if event["type"].startswith("response"))) == [
        "response.created",
        "response.output_item.added",
        "response.content_part.added",
        "response.output_audio_transcript.delta",
        "response.output_audio.delta",
        "response.output_audio.done",
        "response.output_audio_transcript.done",
        "response.content_part.done",
        "response.output_item.done",
        "response.done",
    ]


def test_a_second_turn_remembers_the_first_and_reuses_its_cache(server):
    with sdk(server).realtime.connect(model="gpt-realtime") as connection:
        first = sdk_turn(connection, "name")
        # Or else the next turn would interrupt it, and what had not been played would be forgotten.
        item = first[-1]["response"]["output"][0]["id"]
        connection.conversation.item.truncate(item_id=item, content_index=0, audio_end_ms=9999)
        second = sdk_turn(connection, "which_name")
    assert "Peter" in text_of(second)
    before, usage = first[-1]["response"]["usage"], second[-1]["response"]["usage"]
    assert usage["input_token_details"]["cached_tokens"] >= before["input_tokens"] > 20
    assert usage["total_tokens"] == usage["input_tokens"] + usage["output_tokens"] > usage["input_tokens"]


def test_four_sessions_at_once_get_their_own_answers(server):
    def answer(country):
        with sdk(server).realtime.connect(model="gpt-realtime") as connection:
            text = text_of(sdk_turn(connection, country))
        return [capital for capital in CAPITALS.values() if capital in text]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, CAPITALS)) == [[capital] for capital in CAPITALS.values()]


def test_the_sdk_speaks_beta_and_lists_the_model(server):
    with sdk(server).beta.realtime.connect(model="gpt-4o-realtime-preview") as connection:
        connection.session.update(session={"modalities": ["text", "audio"], "input_audio_transcription": {}})
        events = sdk_turn(connection, "france", "beta")
    assert "Paris" in of_type(events, "response.audio_transcript.done")[0]["transcript"]
    assert of_type(events, "response.audio.delta") and len(of_type(events, "conversation.item.created")) == 2
    assert [model.id for model in sdk(server).models.list()] == ["HuggingFaceTB/SmolVLM2-256M-Video-Instruct"]


def test_the_example_works(server, tmp_path):
    with wave.open(str(tmp_path / "in.wav"), "wb") as question:
        question.setparams((1, 2, RATE, 0, "NONE", ""))
        question.writeframes(pcm(speech("italy")))
    command = [sys.executable, ROOT / "examples/ask.py", "in.wav", "out.wav", f"ws://{server.address}/v1"]
    assert "Rome" in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60).stdout
    assert (tmp_path / "out.wav").stat().st_size > 10_000


def test_a_browser_or_flat_keys_choose_beta_for_good(call):
    browser = call(dialect="beta", subprotocols=["realtime", "openai-insecure-api-key.k", "openai-beta.realtime-v1"])
    assert browser.socket.subprotocol == "realtime" and "modalities" in browser.receive()["session"]
    flat = call(dialect=None, session={"modalities": ["text"]})
    flat.dialect = "beta"
    flat.update(type="realtime", output_modalities=["text"])
    assert of_type(flat.ask("Say hello."), "response.text.delta")


def test_clear_drops_audio_and_commit_takes_the_rest(call):
    caller = call(session={"audio": {"input": {"turn_detection": None, "transcription": {"language": "en-US"}}}})
    caller.append(speech("italy"))
    caller.send("input_audio_buffer.clear")
    caller.send("input_audio_buffer.commit")
    assert caller.receive()["type"] == "input_audio_buffer.cleared"
    assert caller.receive()["error"]["code"] == "input_audio_buffer_commit_empty"
    caller.append(speech("japan"))
    caller.send("input_audio_buffer.commit")
    assert words(caller.next("transcription.completed")["transcript"]) == words("What is the capital of Japan?")
    assert not of_type(caller.sync(), "response.created")


def test_items_keep_their_ids_and_places_and_each_command_is_acknowledged(call):
    caller = call(session={"output_modalities": ["text"]})
    for item_id, after, previous in [("b", None, None), ("d", None, "b"), ("a", "root", None), ("c", "b", "b")]:
        caller.write(f"Item {item_id}", item={"id": item_id}, previous_item_id=after)
        added, done = caller.until("item.done")
        assert (added["item"]["id"], added["previous_item_id"], done["item"]) == (item_id, previous, added["item"])
    caller.send("conversation.item.delete", item_id="d")
    assert caller.receive()["item_id"] == "d"
    caller.send("conversation.item.retrieve", item_id="c")
    assert caller.receive()["item"]["content"] == [{"type": "input_text", "text": "Item c"}]
    caller.write("Last")
    assert caller.next("item.done")["previous_item_id"] == "c"
    caller.write("Again", item={"id": "a"})
    assert caller.receive()["error"]["code"] == "item_exists"


def test_an_item_may_be_a_recording_and_a_deleted_one_is_forgotten(call):
    caller = call(session={"output_modalities": ["text"]})
    for country in ["spain", "japan"]:
        content = [{"type": "input_audio", "audio": base64.b64encode(pcm(speech(country))).decode()}]
        caller.write("", item={"id": country, "content": content})
    caller.send("conversation.item.delete", item_id="japan")
    caller.send("response.create")
    assert "Madrid" in text_of(caller.until("response.done"))


def test_an_update_takes_effect_by_the_next_response(call):
    caller = call(session={"output_modalities": ["text"], "max_output_tokens": 3})
    events = caller.ask(STORY)
    done = events[-1]["response"]
    assert (done["status"], done["status_details"]["reason"]) == ("incomplete", "max_output_tokens")
    assert done["usage"]["output_tokens"] == 3 and of_type(events, "output_text.done") and not audio_of(events)
    caller = call(session={"output_modalities": ["text"]})
    caller.update(instructions="The user is called Ingrid.")
    assert "Ingrid" in text_of(caller.ask("What is my name?"))


def test_decoding_is_greedy_unless_a_temperature_is_set(call):
    def stories(**session):
        settings = {"output_modalities": ["text"], "max_output_tokens": 24, **session}
        return {text_of(call(session=settings).ask(STORY)) for _ in range(3)}

    assert len(stories()) == 1 and len(stories(temperature=1.5)) > 1


def test_a_response_may_override_voice_speed_and_modality_for_itself(call):
    def sound(**output):
        caller = call(session={})
        events = caller.ask("What is the capital of France?", audio={"output": output})
        assert caller.update()["audio"]["output"]["speed"] == 1
        return audio_of(events)

    usual = sound()
    assert sound(voice="alloy") == usual != sound(voice="john") == sound(voice={"id": "en_US-john-medium"})
    assert len(usual) / len(sound(speed=1.5)) == pytest.approx(1.5, rel=0.05)
    assert not audio_of(call().ask("Hello.", output_modalities=["text"]))


def test_an_out_of_band_response_runs_beside_the_conversation_and_stays_out_of_it(call):
    caller = call(session={"max_output_tokens": 20})
    caller.write(STORY)
    caller.send("response.create", response={"metadata": {"topic": "farm"}})
    question = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "The capital of Italy?"}]}
    caller.send(
        "response.create", response={"conversation": "none", "input": [question], "metadata": {"topic": "aside"}}
    )
    first, second = caller.until("response.done"), caller.until("response.done")
    assert [events[-1]["response"]["metadata"]["topic"] for events in (first, second)] == ["farm", "aside"]
    assert all(
        len({delta["response_id"] for delta in of_type(events, "audio.delta")}) == 1 for events in (first, second)
    )
    assert "Rome" in text_of(second) and second[-1]["response"]["conversation_id"] is None
    caller.write("Next")
    assert caller.next("item.added")["previous_item_id"] == first[-1]["response"]["output"][0]["id"]


def test_cancel_then_create_succeeds_and_harmless_races_have_the_known_codes(call):
    caller = call(session=MANUAL)
    caller.write(STORY)
    for kind in ["response.create", "response.create", "response.cancel", "response.cancel"]:
        caller.send(kind, event_id=kind)
    assert caller.next("error")["error"]["code"] == "conversation_already_has_active_response"
    assert caller.next("response.done")["response"]["status_details"]["reason"] == "client_cancelled"
    error = caller.receive()["error"]
    assert (error["code"], error["event_id"]) == ("response_cancel_not_active", "response.cancel")
    caller.send("response.create")
    caller.send("response.cancel")
    caller.send("response.create", response={"max_output_tokens": 4})
    assert [caller.next("response.done")["response"]["status"] for _ in range(2)] == ["cancelled", "incomplete"]


@pytest.mark.parametrize(("kind", "codec"), [("audio/pcmu", "mulaw"), ("audio/pcma", "alaw")])
def test_g711_goes_both_ways(server, call, kind, codec):
    caller = call()
    audio = caller.update(audio={"input": {"format": {"type": kind}}, "output": {"format": {"type": kind}}})["audio"]
    assert audio["input"]["format"] == audio["output"]["format"] == {"type": kind}
    caller.append(ffmpeg(pcm(turn("france")), ("s16le", RATE), (codec, 8000)), size=160)
    assert "Paris" in transcribe(
        server, ffmpeg(audio_of(caller.until("response.done")), (codec, 8000), ("s16le", RATE))
    )


def test_a_transcription_session_never_replies_and_needs_no_other_model(start_server, call):
    server = start_server('[thinker]\nenabled = false\nmodel = "no/such-model"\n')
    ga = call(server, query="intent=transcription")
    beta = call(server, dialect="beta", headers={"OpenAI-Beta": "realtime=v1"})
    beta.send("transcription_session.update", session={"input_audio_transcription": {"model": "whisper-1"}})
    beta.next("transcription_session.updated")
    for caller in (ga, beta):
        caller.append(turn("spain"))
        assert "Spain" in caller.next("transcription.completed")["transcript"]
        caller.send("response.create")
        assert caller.receive()["error"]["code"] == "unsupported_feature"


def test_extensions_come_only_on_request(call):
    caller = call(dialect=None, query="extensions=1", session={"type": "realtime", **MANUAL})
    caller.append(speech("france"))
    caller.send("input_audio_buffer.commit")
    caller.send("response.create")
    latency = caller.next("response.done")["antiphon_latency_ms"]
    assert 0 < latency["heard"] < latency["first_token"] < latency["first_audio"]
    assert caller.receive()["type"] == "antiphon.input.settled"
    assert "antiphon_" not in json.dumps(call().ask("Hello."))


def test_keywords_and_languages_are_echoed_and_bounded(call):
    hints = {"model": "whisper-1", "keywords": ["Madrid", "capital of Spain"], "languages": ["en-GB", "de"]}
    ga, beta = call(), call(dialect="beta", headers={"OpenAI-Beta": "realtime=v1"})
    assert ga.update(audio={"input": {"transcription": hints}})["audio"]["input"]["transcription"] == hints
    assert beta.update(input_audio_transcription=hints)["input_audio_transcription"] == hints
    for key, value in [
        ("keywords", "Madrid"),
        ("keywords", [7]),
        ("keywords", ["a" * 129]),
        ("keywords", ["a"] * 257),
        ("languages", ["en", "klingon"]),
    ]:
        ga.send("session.update", session={"type": "realtime", "audio": {"input": {"transcription": {key: value}}}})
        error = ga.receive()["error"]
        assert error["code"] == "invalid_value" and key in error["param"]
    ga.append(turn("spain"))
    assert "Spain" in ga.next("transcription.completed")["transcript"]


@pytest.mark.parametrize("dialect", ["ga", "beta", "duplex"])
def test_an_update_of_one_nested_field_keeps_its_siblings(call, dialect):
    options = {"beta": {"headers": {"OpenAI-Beta": "realtime=v1"}}, "duplex": {"query": "duplex=1"}}.get(dialect, {})
    caller = call(dialect=dialect, **options)

    def update(key, value):
        if dialect == "ga":
            return caller.update(audio={"input": {key: value}})["audio"]["input"][key]
        key = "input_audio_transcription" if key == "transcription" else key
        return caller.update(**{key: value})[key]

    hints = {"model": "whisper-1", "language": "en", "keywords": ["Madrid", "Rome"]}
    update("transcription", hints)
    assert update("transcription", {"prompt": "Capitals."}) == hints | {"prompt": "Capitals."}
    assert update("transcription", {"prompt": None, "keywords": ["Oslo"]}) == hints | {"keywords": ["Oslo"]}
    assert update("transcription", None) is None and update("transcription", {}) == {}

    detection = update("turn_detection", {"type": "server_vad", "silence_duration_ms": 900, "create_response": False})
    assert update("turn_detection", {"threshold": 0.6}) == detection | {"threshold": 0.6}
    semantic = update("turn_detection", {"type": "semantic_vad"})
    assert semantic["create_response"] and not detection["create_response"]
    assert update("turn_detection", {"eagerness": "low"}) == semantic | {"eagerness": "low"}

    caller.update(tracing={"workflow_name": "calls", "metadata": {"a": 1, "b": 2}})
    tracing = caller.update(tracing={"metadata": {"b": 3}})["tracing"]
    assert tracing == {"workflow_name": "calls", "metadata": {"a": 1, "b": 3}}


def test_a_format_keeps_its_rate_until_its_type_changes(call):
    # The SDK's types allow only 24 kHz.
    caller = call(dialect=None)
    for sent, expected in [
        ({"rate": 16_000}, {"type": "audio/pcm", "rate": 16_000}),
        ({"type": "audio/pcm"}, {"type": "audio/pcm", "rate": 16_000}),
        ({"type": "audio/pcmu"}, {"type": "audio/pcmu"}),
        ({"rate": 16_000}, {"type": "audio/pcmu", "rate": 16_000}),
        ({"type": "audio/pcm"}, {"type": "audio/pcm", "rate": RATE}),
    ]:
        audio = caller.update(audio={"input": {"format": sent}, "output": {"format": sent}})["audio"]
        assert audio["input"]["format"] == audio["output"]["format"] == expected


@pytest.mark.parametrize("dialect", ["ga", "beta"])
def test_audio_may_be_cut_in_the_middle_of_a_sample(call, dialect):
    if dialect == "ga":
        caller = call(session={"audio": {"input": {"turn_detection": None, "transcription": {}}}})
    else:
        session = {"turn_detection": None, "input_audio_transcription": {}}
        caller = call(dialect=dialect, headers={"OpenAI-Beta": "realtime=v1"}, session=session)

    def heard(audio, size):
        caller.append(audio, size)
        caller.send("input_audio_buffer.commit")
        return words(caller.next("transcription.completed")["transcript"])

    audio = pcm(speech("france"))
    caller.append(b"\x7f")
    caller.send("input_audio_buffer.clear")
    # The commit, too, comes in the middle of a sample.
    assert heard(audio + audio[:1], 1001) == heard(audio[1:], 4800) == words("What is the capital of France?")


def test_transcripts_complete_in_item_order_when_audio_comes_at_once(call):
    caller = call(session={"type": "transcription", **MANUAL})
    for audio in (b"".join(pcm(speech(name)) for name in CAPITALS), bytes(RATE), speech("no")):
        caller.append(audio)
        caller.send("input_audio_buffer.commit")
    completed = [caller.next("transcription.completed")["item_id"] for _ in range(3)]
    assert completed == [event["item_id"] for event in of_type(caller.events, "buffer.committed")]


def trimmed(samples):
    loud = np.flatnonzero(np.abs(samples) > 0.01)
    return samples[loud[0] : loud[-1]]


@pytest.mark.parametrize(
    "session",
    [
        {"type": "transcription"},
        {"type": "transcription", **MANUAL},
        {"audio": {"input": {"transcription": {"delay": "medium"}}}, "max_output_tokens": 4},
    ],
    ids=["detector", "manual", "conversation"],
)
def test_captions_come_while_the_caller_speaks_and_join_to_the_transcript(call, session):
    caller = call(session=session)
    countries = ["france", "japan"]
    audio = b"".join(pcm(trimmed(speech(name))) for name in countries)
    for start in range(0, len(audio), RATE // 5):
        caller.append(audio[start : start + RATE // 5])
        time.sleep(0.1)
    # The turn is still open, however slow the machine.
    first = caller.next("transcription.delta")
    assert not of_type(caller.events, "buffer.committed")
    caller.send("input_audio_buffer.commit")
    done = caller.next("transcription.completed")
    deltas = of_type(caller.events, "transcription.delta")
    assert len(deltas) > 1 and "".join(delta["delta"] for delta in deltas) == done["transcript"]
    assert first["item_id"] == done["item_id"] == of_type(caller.events, "buffer.committed")[0]["item_id"]
    assert [word for word in words(done["transcript"]) if word in CAPITALS] == countries, done["transcript"]
