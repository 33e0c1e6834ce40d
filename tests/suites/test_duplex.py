"""vLLM-Omni's duplex dialect."""

import time

import numpy as np
import pytest
from caller import STORY, audio_of, of_type, silence, speech, text_of, turn
from websockets.exceptions import ConnectionClosed

RATE = 16_000
NATIVE = {"auto_response": True, "report_settled": True}


@pytest.fixture
def duplex(call):
    def connect(server=None, **session):
        return call(server, dialect="duplex", query="duplex=1&autostart=0", session=session or None)

    return connect


def kinds(events):
    return [event["type"].removeprefix("conversation.").removeprefix("input_audio_buffer.") for event in events]


def decisions(events):
    return [event["response"]["metadata"] for event in of_type(events, "response.listen")]


def start_story(caller):
    caller.write(STORY)
    caller.send("response.create", response={"instructions": "", "max_output_tokens": 60})
    return caller.next("audio.delta")


def test_the_handshake_and_capabilities_tell_the_truth(server, call, duplex):
    caller = duplex(ref_audio="data:audio/wav;base64,AAAA", voice="NATF2.pt", temperature="warm")
    created, updated = caller.events
    assert created["session"] == updated["session"] and created["resume_token"] and "server_event_seq" not in created
    assert updated["server_event_seq"] == 1
    session, capabilities = created["session"], created["session"]["capabilities"]
    assert (session["ref_audio_used"], session["turn_detection"]) == (False, None)
    assert session["audio"]["input"]["sample_rate_hz"] == RATE and capabilities["chunk_period_ms"] == 80
    assert not capabilities["supports_model_native_turn_policy"] and not capabilities["supports_voice_cloning"]

    alias = type("Alias", (), {"url": f"ws://{server.address}/v1/duplex"})
    assert kinds(call(alias, dialect="duplex", query="model=m").until("updated")) == [
        "session.created",
        "session.updated",
    ]
    assert call(dialect="duplex", session={"extra_body": NATIVE}).events[-1]["session"]["capabilities"]

    refused = duplex()
    refused.send("session.update", session={"input_audio_format": "opus"})
    assert refused.receive()["error"]["code"] == "invalid_session_config"
    with pytest.raises(ConnectionClosed):
        refused.receive()


def test_a_manual_turn_has_the_dialects_order(duplex):
    caller = duplex(model="m")
    caller.send("response.create")
    assert caller.receive()["error"]["code"] == "response_create_without_input"
    caller.append(silence(0.5, RATE))
    caller.send("input_audio_buffer.commit")
    assert of_type(caller.until("response.listen"), "committed")[0]["event"]["empty"]

    caller.append(speech("france", RATE))
    caller.send("input.commit")
    events = caller.until("rate_limits.updated")
    order = [kind for kind in kinds(events) if not kind.endswith((".delta", ".completed"))]
    assert " ".join(order) == (
        "speech_started speech_stopped item.added item.created committed item.done "
        "response.created item.added item.created response.output_item.added response.content_part.added "
        "response.speak response.output_audio.done response.output_audio_transcript.done response.content_part.done "
        "response.output_item.done item.done response.done rate_limits.updated"
    )
    last = of_type(events, "audio.delta")[-1]
    assert "Paris" in text_of(events) and last["item_id"] == f"item_{last['response_id']}"
    assert last["metadata"]["audio_duration_ms"] == pytest.approx(
        len(audio_of(events)) * 500 / last["sample_rate_hz"], abs=1
    )
    assert [event["server_event_seq"] for event in caller.events[1:]] == list(range(1, len(caller.events)))


@pytest.mark.parametrize("unit_ms", [80, 1000])
def test_native_mode_decides_each_unit_and_answers_with_no_commit(duplex, unit_ms):
    caller = duplex(turn_detection=None, extra_body=NATIVE | {"chunk_period_ms": unit_ms})
    audio = np.concatenate([turn("france", RATE), silence(1, RATE)])
    caller.append(audio.astype("<f4").tobytes(), size=10**7, format="pcm_f32le")
    events = caller.until("response.done")
    assert "Paris" in text_of(events)
    units = [(decision["unit_index"], decision["input_end_ms"]) for decision in decisions(events)]
    assert units == [(index, (index + 1) * unit_ms) for index in range(audio.size // (16 * unit_ms))]
    assert of_type(events, "response.speak")[0]["metadata"]["unit_index"] == units[-1][0]


def test_a_decision_follows_a_commit_on_a_unit_boundary_and_after_a_cancel(duplex):
    caller = duplex(extra_body=NATIVE)
    caller.append(silence(0.16, RATE))
    caller.send("input_audio_buffer.commit")
    caller.until("committed")
    assert kinds(caller.until("settled")) == ["item.done", "response.listen", "antiphon.input.settled"]

    caller.append(speech("italy", RATE))
    caller.send("input_audio_buffer.commit")
    caller.until("committed")
    events = caller.until("settled")
    assert "Rome" in text_of(events) and not decisions(events)

    start_story(caller)
    caller.send("input_audio_buffer.commit")
    caller.until("committed")
    caller.send("response.cancel")
    assert caller.next("response.done")["response"]["status"] == "cancelled"
    assert decisions(caller.until("settled"))[0]["model_listen"]


@pytest.mark.parametrize(("policy", "action"), [("listen_only", "listen"), ("barge_in_on_speech", "barge_in")])
def test_both_overlap_policies(duplex, policy, action):
    caller = duplex(overlap_policy=policy, extra_body=NATIVE)
    first = start_story(caller)
    caller.append(np.concatenate([turn("yeah", RATE), turn("japan", RATE)]))
    assert caller.next("overlap.decision")["reason"] == "short_ack_transcript"
    assert caller.next("overlap.decision")["action"] == action
    while "Tokyo" not in text_of(caller.events):
        caller.receive()
    assert caller.update()["epoch"] == (action == "barge_in")
    assert of_type(caller.events, "response.done")[0]["response_id"] == first["response_id"]


def test_a_commit_during_a_reply_is_answered_after_it(duplex):
    caller = duplex(model="m")
    caller.write(STORY)
    caller.send("response.create", response={"max_output_tokens": 30})
    caller.append(speech("spain", RATE), transcript="What is the capital of Italy?", size=10**6)
    caller.send("input_audio_buffer.commit", response_create=True)
    events = caller.until("response.done")
    assert of_type(events, "overlap.decision")[0]["reason"] == "policy_listen_only"
    assert of_type(events, "committed")[0]["event"]["overlap_deferred"]
    assert "Rome" in text_of(caller.until("response.done"))


@pytest.mark.parametrize(
    ("kind", "reason", "when_idle"),
    [
        ("response.cancel", "client_cancelled", "error"),
        ("output_audio_buffer.clear", "output_audio_buffer_clear", "output_audio_buffer.cleared"),
        ("barge_in", "barge_in", "input_audio_buffer.cleared"),
        ("input.cancel", "client_cancelled", "input_audio_buffer.cleared"),
    ],
)
def test_every_cancel(duplex, kind, reason, when_idle):
    caller = duplex(model="m")
    start_story(caller)
    caller.send(kind)
    done = caller.next("response.done")["response"]
    assert (done["status_details"]["reason"], done["metadata"]["epoch"]) == (reason, 1)
    caller.sync()
    caller.send("turn.signal", event=kind)
    assert caller.receive()["type"] == when_idle and caller.update()["epoch"] == 1


def test_history_follows_playback_acks(duplex):
    caller = duplex(model="m")
    first = start_story(caller)
    caller.until("rate_limits.updated")
    marks = [mark for delta in of_type(caller.events, "audio.delta") for mark in delta["metadata"]["audio_text_marks"]]
    for mark in (marks[2], marks[6]):
        caller.send("playback.ack", played_ms=mark["audio_end_ms"] + 1, response_id=first["response_id"])
        assert caller.receive()["event"]["history_committed"]
        assert caller.remembered(first["item_id"]) == text_of(caller.events)[: mark["text_chars"]]
    caller.append(silence(0.1, RATE), force_barge_in=True, size=10**6)
    assert kinds(caller.sync()) == ["overlap.decision", "output_audio_buffer.cleared"]
    assert caller.remembered(first["item_id"]) == text_of(caller.events)[: marks[6]["text_chars"]]
    caller.send("playback.ack", played_ms=1, response_id="other")
    assert caller.receive()["error"]["code"] == "playback_item_not_found"


def resume(duplex, created, last_seq, server=None, **fields):
    caller = duplex(server)
    request = {"session_id": created["session"]["id"], "resume_token": created["resume_token"], **fields}
    caller.send("session.resume", last_received_server_event_seq=last_seq, **request)
    return caller, caller.receive()


def test_a_resumed_session_replays_what_was_missed_and_remembers(duplex):
    caller = duplex(modalities=["text"])
    caller.write("Hello, my name is Peter.")
    caller.send("response.create")
    caller.until("response.created")
    created, seen = caller.events[0], caller.events[-1]
    caller.socket.close()

    assert resume(duplex, created, 1, resume_token="guess")[1]["error"]["code"] == "invalid_resume_token"
    assert resume(duplex, created, 999)[1]["error"]["code"] == "session_resume_conflict"
    second, resumed = resume(duplex, created, seen["server_event_seq"] - 1)
    assert resumed["attachment_generation"] == 2 and second.receive() == seen
    last = second.next("rate_limits.updated")["server_event_seq"]
    second.send("session.event_ack", server_event_seq=last)
    second.send("session.heartbeat")
    assert second.receive()["type"] == "session.heartbeat_ack"
    assert resume(duplex, created, last)[1]["error"]["code"] == "invalid_resume_token"
    assert resume(duplex, resumed, 1)[1]["reason"] == "journal_gap"

    third, _ = resume(duplex, resumed, last + 1)
    assert second.receive()["type"] == "session.replaced"
    assert "Peter" in text_of(third.ask("What is my name?"))
    third.send("session.close", reason="finished")
    assert third.next("session.closed")["reason"] == "finished"
    with pytest.raises(ConnectionClosed, match="finished"):
        third.receive()
    assert resume(duplex, resumed, 1)[1]["error"]["code"] == "session_resume_expired"


def test_leases_graces_and_journals_run_out(start_server, duplex):
    server = start_server("[session]\nlease_s = 2\nresume_grace_s = 1\njournal_bytes = 20_000\n")
    gone, idle = duplex(server, model="m"), duplex(server, model="m")
    gone.socket.close()
    for _ in range(6):
        time.sleep(0.5)
        idle.send("session.heartbeat")
        idle.next("heartbeat_ack")
    assert resume(duplex, gone.events[0], 1, server)[1]["error"]["code"] == "session_resume_expired"
    events = idle.ask("What is the capital of France?")
    assert [event["reason"] for event in of_type(events, "resync_required")] == ["journal_overflow"]
    assert "server_event_seq" not in events[-1]
    assert idle.next("session.expired")["reason"] == "idle_ttl_expired"


def test_the_strict_contract(start_server, duplex):
    server = start_server("[session]\nstrict_packets = true\n")
    caller = duplex(server, input_audio_format="pcm_f32le", extra_body=NATIVE)
    for audio, fields in [(bytes(5124), {}), (bytes(6), {}), (b"\xff" * 4, {}), (bytes(4), {"sample_rate_hz": 24_000})]:
        caller.append(audio, size=10**6, **fields)
        assert caller.receive()["error"]["code"] == "bad_event"
    caller.append(speech("france", RATE).astype("<f4").tobytes(), size=3000)
    caller.send("input_audio_buffer.commit")
    assert "Paris" in text_of(caller.until("settled"))

    manual = duplex(server, input_audio_format="pcm_f32le")
    manual.append(bytes(5124), size=5120)
    manual.send("input_audio_buffer.commit")
    assert manual.receive()["error"]["code"] == "internal_error"


def test_a_packet_must_hold_whole_samples(duplex):
    caller = duplex(model="m")
    caller.append(bytes(3))
    assert caller.receive()["error"]["code"] == "bad_audio"


def test_a_first_update_gives_the_dialect_away_even_if_it_is_refused(call):
    caller = call(dialect="duplex")
    caller.send("session.update", session={"extra_body": NATIVE, "speed": 9})
    caller.until("error")
    session = caller.update(extra_body=NATIVE)
    assert (session["turn_detection"], session["audio"]["input"]["sample_rate_hz"]) == (None, RATE)
    assert not session["capabilities"]["supports_session_resume"]
    caller.append(silence(0.08, RATE))
    assert caller.receive()["type"] == "response.listen"
