"""Telephone calls, from a stand-in for Twilio whose signatures are made by Twilio's own library."""

import json
import os
import subprocess
from xml.etree import ElementTree

import httpx
import pytest
from caller import BINARY, PATIENCE, RATE, STORY, of_type, text_of, transcribe, words
from twilio_standin import (
    FORMAT,
    PUBLIC,
    STREAM,
    TOKEN,
    Phone,
    open_stream,
    serving_telephones,
    signed,
    skip_to,
    start_message,
    wait_for,
)
from watching import metrics, wait_until_idle
from websockets.exceptions import ConnectionClosed, InvalidStatus

VOICE = "/v1/twilio/voice"
WEBHOOK = f"https://{PUBLIC}{VOICE}"
FORM = {"CallSid": "CA" + "1" * 32, "From": "+15005550006", "CallerCity": "SÃO PAULO", "CallerZip": "", "To": "a&b=c"}
GREETING = "Good morning. How can I help you?"


@pytest.fixture(scope="module")
def exchange(tmp_path_factory):
    folder, environment = tmp_path_factory.mktemp("twilio"), os.environ | {"ANTIPHON_TWILIO_AUTH_TOKEN": TOKEN}
    with serving_telephones(folder, f'greeting = "{GREETING}"', env=environment) as running:
        yield running


def post(server, path, **options):
    return httpx.post(server.http + path, trust_env=False, timeout=PATIENCE, **options)


@pytest.fixture
def follow(exchange, call):
    """Opens a call's sideband socket, as soon as the server has the call."""

    def attempt(phone):
        try:
            return call(exchange, query=f"call_id={phone.call_sid}")
        except InvalidStatus as refusal:
            assert refusal.response.status_code == 404

    return lambda phone: wait_for(lambda: attempt(phone))


def ending(socket):
    with pytest.raises(ConnectionClosed) as closed:
        while True:
            socket.recv(PATIENCE)
    return closed.value.rcvd.code, closed.value.rcvd.reason


@pytest.mark.parametrize("query, url", [("", WEBHOOK), ("?a=b%20c", WEBHOOK.replace("/phone", ":443/phone"))])
def test_the_webhook_connects_the_call_to_the_stream(exchange, query, url):
    response = post(exchange, VOICE + query, data=FORM, headers=signed(url + query, FORM))
    assert (response.status_code, response.headers["content-type"]) == (200, "text/xml")
    twiml = ElementTree.fromstring(response.content)
    assert [element.tag for element in twiml.iter()] == ["Response", "Connect", "Stream"]
    assert twiml.find("Connect/Stream").attrib == {"url": f"wss://{PUBLIC}{STREAM}"}


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"X-Twilio-Signature": ""},
        {"X-Twilio-Signature": "not base64"},
        signed(WEBHOOK, FORM, "another token"),
        signed(f"wss://{PUBLIC}{STREAM}", token="another token"),
        signed(WEBHOOK, FORM | {"From": "+15005550007"}),
        signed(f"https://elsewhere.invalid{VOICE}", FORM),
    ],
    ids=["missing", "empty", "unreadable", "token", "stream-token", "form", "url"],
)
def test_a_wrong_signature_opens_neither_route(exchange, headers):
    before = metrics(exchange)["refusals_total invalid_signature"]
    response = post(exchange, VOICE, data=FORM, headers=headers)
    assert (response.status_code, response.json()["error"]["code"]) == (403, "invalid_signature")
    assert WEBHOOK in response.json()["error"]["message"]
    with pytest.raises(InvalidStatus, match="403"):
        open_stream(exchange, headers)
    assert metrics(exchange)["refusals_total invalid_signature"] == before + 2


def test_an_oversized_form_is_refused(exchange):
    form = FORM | {"Padding": "x" * 66_000}
    assert post(exchange, VOICE, data=form, headers=signed(WEBHOOK, form)).status_code == 400


def test_telephones_are_off_by_default_and_need_a_token(server, tmp_path):
    response = post(server, VOICE, data=FORM, headers=signed(WEBHOOK, FORM, ""))
    assert response.status_code == 404 and "twilio.public_url" in response.text
    with pytest.raises(InvalidStatus, match="404"):
        open_stream(server)
    (config := tmp_path / "config.toml").write_text(f'twilio.public_url = "https://{PUBLIC}"')
    command = [BINARY, "serve", "--port", "0", "--config", config]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 1 and "twilio.auth_token" in result.stderr


def test_a_caller_is_greeted_and_then_answered(exchange, follow):
    with Phone(exchange, sticks_at_ms=0) as phone:
        sideband = follow(phone)
        phone.resume()
        skip_to(sideband, "output_audio_buffer.stopped")
        greeting_ms = phone.played_ms
        assert words(transcribe(exchange, phone.heard(RATE))) == words(GREETING)
        phone.say("france")
        events = sideband.until("output_audio_buffer.stopped")
        assert "Paris" in text_of(events) and "paris" in words(transcribe(exchange, phone.heard(RATE, greeting_ms)))
        assert of_type(events, "output_audio_buffer.started") and not of_type(events, "audio.delta")
        assert not phone.waiting and not phone.cleared_ms
    assert ending(sideband.socket)[0] == 1000
    wait_until_idle(exchange)


def test_a_barge_in_clears_the_line_and_history_keeps_what_the_marks_say_was_heard(exchange, follow):
    with Phone(exchange, sticks_at_ms=3000, greeting="", instructions="") as phone:
        sideband = follow(phone)
        whole = text_of(sideband.ask(STORY, max_output_tokens=100))
        wait_for(lambda: phone.played_ms == 3000)
        heard, last_mark_ms = phone.heard(RATE), phone.echoed_ms[-1]
        phone.say("france")
        events = sideband.until("item.truncated")
        assert of_type(events, "speech_started") and len(of_type(events, "output_audio_buffer.cleared")) == 1
        assert events[-1]["audio_end_ms"] == last_mark_ms
        # The marks that the clear sent back must not count towards the next reply.
        assert "Paris" in text_of(sideband.until("output_audio_buffer.stopped"))
        assert phone.cleared_ms == [3000] and not phone.waiting
        assert "paris" in words(transcribe(exchange, phone.heard(RATE, 3000)))
        remembered = sideband.remembered(events[-1]["item_id"])
    assert whole.startswith(remembered) and whole[len(remembered)].isspace() and len(words(remembered)) > 4
    assert abs(len(words(remembered)) - len(words(transcribe(exchange, heard)))) <= 1


def test_an_application_sets_up_a_call_sees_its_keys_and_hangs_up(exchange, follow):
    with Phone(exchange, greeting="", instructions="Be brief.", voice="john") as phone:
        sideband = follow(phone)
        session = sideband.next("session.created")["session"]
        assert session["instructions"] == "Be brief." and "john" in session["audio"]["output"]["voice"]
        phone.send("a_future_event")
        phone.send("mark", name="never sent")
        for key in "1*#":
            phone.press(key)
        assert [sideband.next("dtmf_event_received")["event"] for _ in range(3)] == list("1*#")
        assert post(exchange, f"/v1/realtime/calls/{phone.call_sid}/hangup").status_code == 200
        assert ending(sideband.socket) == (1000, "hangup")
        phone.thread.join(PATIENCE)
        assert phone.socket.close_code == 1000 and not phone.played
    wait_until_idle(exchange)


@pytest.mark.parametrize(
    "messages, reason",
    [
        (["{"], "not one of Twilio's"),
        ([{"event": "start"}], "not one of Twilio's"),
        ([{"event": "media", "media": {"payload": ""}}], "did not begin with a start"),
        ([start_message(mediaFormat=FORMAT | {"sampleRate": 16_000})], "mediaFormat"),
        ([start_message(callSid="../call")], "callSid"),
        ([start_message(customParameters={"voice": "nobody"})], "voice"),
        ([start_message(), {"event": "media", "media": {"payload": "%"}}], "base64"),
        ([start_message(), {"event": "dtmf", "dtmf": {"digit": "12"}}], "not one of Twilio's"),
        ([start_message(), {"event": "media", "media": {"payload": "A" * 66_000}}], "size limit"),
    ],
)
def test_a_malformed_message_ends_its_call_with_the_reason(exchange, messages, reason):
    with open_stream(exchange) as socket:
        for message in messages:
            socket.send(message if isinstance(message, str) else json.dumps(message))
        code, given = ending(socket)
    assert code == 1008 and reason in given
    wait_until_idle(exchange)


def test_a_call_has_one_stream_and_a_line_that_drops_leaves_nothing_behind(exchange):
    with Phone(exchange) as phone:
        wait_for(lambda: phone.played)
        # Twilio may sign a stream's URL with a slash at its end.
        with open_stream(exchange, signed(f"wss://{PUBLIC}{STREAM}/")) as second:
            second.send(json.dumps(start_message(callSid=phone.call_sid)))
            assert ending(second) == (1008, "that call is already connected")
        assert metrics(exchange)["sessions"] == 1
        phone.socket.close_socket()
        wait_until_idle(exchange)
