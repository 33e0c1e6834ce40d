"""Bad messages, limits, and clients that misbehave."""

import json
import socket
import time

import pytest
from caller import STORY, Caller, of_type, speech, text_of, turn, words
from websockets.exceptions import ConnectionClosed

MANUAL = {"audio": {"input": {"turn_detection": None, "transcription": {}}}}
PARTIAL_SAMPLE = {"type": "input_audio", "audio": "AAAA"}


def update(**session):
    return {"type": "session.update", "session": {"type": "realtime", "instructions": "Changed.", **session}}


BAD = [
    ('{"type": "session.update", ', "invalid_json", "JSON"),
    ("[" * 100_000, "invalid_json", "JSON"),
    (json.dumps(update(metadata=[0] * 200_000)), "event_too_large", "100000"),
    ("[]", "invalid_event", "object"),
    (b"\x00\x01", "invalid_json", "text frame"),
    ({"audio": ""}, "invalid_event", "type"),
    ({"type": "session.dance"}, "unknown_event", "session.dance"),
    ({"type": "input_audio_buffer.append", "audio": "no base64!"}, "bad_audio", "base64"),
    ({"type": "conversation.item.create", "item": {"content": [PARTIAL_SAMPLE]}}, "bad_audio", "3 bytes"),
    ({"type": "input_audio_buffer.append"}, "missing_required_parameter", "audio"),
    (update(audio={"input": {"format": {"type": "audio/opus"}}}), "unsupported_audio_format", "audio/opus"),
    (update(audio={"input": {"format": {"type": "audio/pcm", "rate": 7}}}), "unsupported_audio_format", "7 Hz"),
    (update(audio={"input": {"turn_detection": {"type": "psychic"}}}), "unsupported_turn_detection", "psychic"),
    (update(audio={"input": {"turn_detection": {"threshold": 1e300}}}), "unsupported_turn_detection", "threshold"),
    (update(audio={"input": {"transcription": {"language": "xx"}}}), "invalid_value", "xx"),
    (update(audio={"output": {"voice": "nobody"}}), "invalid_voice", "en_US-john-medium"),
    (update(audio={"output": {"speed": 0}}), "invalid_value", "speed"),
    (update(max_output_tokens=-1), "invalid_value", "max_output_tokens"),
    (update(instructions=5), "invalid_value", "instructions"),
    (update(tools=[{"type": "mcp", "server_label": "f"}]), "unsupported_feature", "mcp"),
    ({"type": "conversation.item.delete", "item_id": "lost"}, "item_not_found", "lost"),
    ({"type": "conversation.item.create", "item": {}, "previous_item_id": "lost"}, "item_not_found", "lost"),
    ({"type": "conversation.item.create", "item": {"content": "x" * 2_000_000}}, "input_backpressure", "1048576"),
    ({"type": "response.create", "response": {"temperature": 9}}, "invalid_value", "temperature"),
]


def test_each_bad_message_gets_one_error_that_names_its_cause_and_nothing_is_lost(call):
    caller, question = call(session=MANUAL), speech("france")
    caller.append(question[:20_000])
    for message, code, cause in BAD:
        is_event = isinstance(message, dict)
        caller.socket.send(json.dumps({**message, "event_id": "mine"}) if is_event else message)
        error = caller.receive()["error"]
        assert error["code"] == code and cause in error["message"], error
        assert error.get("event_id") == ("mine" if is_event else None)
    assert caller.update()["instructions"] != "Changed."
    caller.append(question[20_000:])
    caller.send("input_audio_buffer.commit")
    assert words(caller.next("transcription.completed")["transcript"]) == words("What is the capital of France?")


def test_a_prompt_too_long_for_the_context_fails_alone(call):
    caller = call(session={"output_modalities": ["text"]})
    details = caller.ask("word " * 100_000)[-1]["response"]["status_details"]
    assert details["type"] == "failed" and "context" in details["error"]["message"]
    assert "Paris" in text_of(caller.ask("What is the capital of France?"))


def test_fragments_are_joined_and_a_message_over_the_limit_is_refused_by_it(start_server, call):
    caller = call(start_server("[server]\nmax_message_bytes = 300_000\n"), session={})
    fits, too_long = (json.dumps(update(instructions="é" * count), ensure_ascii=False) for count in (100_000, 200_000))
    caller.socket.send(fits[start : start + 999] for start in range(0, len(fits), 999))
    assert caller.receive()["session"]["instructions"] == "é" * 100_000
    for message in (too_long, [too_long[:100_000], too_long[100_000:-9], too_long[-9:]]):
        caller.socket.send(message)
        assert "300000 bytes" in caller.receive()["error"]["message"]
        assert caller.sync() == []
    # A frame that claims to be a terabyte long.
    caller.socket.socket.sendall(b"\x81\xff" + (1 << 40).to_bytes(8) + bytes(4 + (2 << 20) + 4096))
    assert caller.receive()["error"]["code"] == "event_too_large"


def admitted(server):
    """Waits for the server's one slot."""
    for _ in range(300):
        caller = Caller(server)
        if caller.receive()["type"] == "session.created":
            return caller
        time.sleep(0.1)
    pytest.fail("the slot was never freed")


def test_a_full_server_says_so_and_every_way_of_leaving_frees_the_slot(start_server, call):
    server = start_server("[server]\nmax_sessions = 1\npeer_timeout_s = 2\n")
    first = admitted(server)
    refused = call(server)
    assert refused.receive()["error"]["code"] == "resource_exhausted"
    with pytest.raises(ConnectionClosed):
        refused.receive()

    first.write(STORY)
    first.send("response.create")
    first.next("audio.delta")
    first.socket.socket.shutdown(socket.SHUT_RDWR)
    second = admitted(server)
    assert "farm" not in text_of(second.ask("What is the capital of France?"))
    assert len(of_type(second.events, "response.created")) == 1
    second.socket.close()

    # A peer that never answers a ping.
    time.sleep(0.2)
    host, port = server.address.split(":")
    with socket.create_connection((host, int(port))) as dead:
        upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: YQ=="
        dead.sendall(f"GET /v1/realtime HTTP/1.1\r\nHost: {host}\r\n{upgrade}\r\n\r\n".encode())
        received = b""
        while b"session.created" not in received:
            received += dead.recv(4096)
        admitted(server).socket.close()


def test_a_client_that_stops_reading_is_closed_and_stalls_nobody(start_server, call):
    server = start_server("[session]\nmax_pending_output_bytes = 200_000\n")
    stuck = call(server, max_queue=1, session={"instructions": "x" * 100_000})
    # Each answer repeats the instructions, so together they are far more than the sockets' buffers hold.
    for _ in range(400):
        stuck.send("session.update", session={"type": "realtime"})
    assert "Paris" in text_of(call(server).ask("What is the capital of France?"))
    assert stuck.next("error")["error"]["code"] == "output_backpressure"


def test_an_upload_far_larger_than_the_input_bound_is_slowed_and_not_lost(start_server, call):
    server = start_server("[session]\nmax_pending_input_bytes = 50_000\n[hearing]\nmailbox = 1\n")
    caller = call(server, max_queue=None, session={"type": "transcription"})
    for name in 3 * ["france", "japan", "spain"]:
        caller.append(turn(name))
    heard = [words(caller.next("transcription.completed")["transcript"])[-1] for _ in range(9)]
    assert sorted(heard) == sorted(3 * ["france", "japan", "spain"])


def test_more_turns_at_once_than_hearing_has_memory_for_all_get_through(start_server, call):
    server = start_server("[hearing]\nbatch = 1\n[thinker]\nenabled = false\n")
    callers = [call(server, session=MANUAL) for _ in range(12)]
    for caller in callers:
        caller.append(speech("japan"))
    for caller in callers:
        caller.send("input_audio_buffer.commit")
    assert all("Japan" in caller.next("transcription.completed")["transcript"] for caller in callers)
