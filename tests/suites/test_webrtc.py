"""Calls over WebRTC, from aiortc and from OpenAI's Agents SDK in Chromium."""

import base64
import contextlib
import functools
import http.server
import itertools
import json
import random
import re
import select
import shutil
import socket
import threading
import time

import httpx
import openai
import pytest
import soundfile
from caller import (
    PATIENCE,
    RATE,
    ROOT,
    STORY,
    audio_of,
    of_type,
    pcm,
    silence,
    speech,
    text_of,
    transcribe,
    turn,
    unpcm,
    words,
)
from conftest import serving
from playwright.sync_api import sync_playwright
from test_access import KEY, OTHER_KEY, bearer, refusal, sdk
from test_console import eventually
from test_hearing import upload
from watching import metrics, wait_until_idle
from webrtc_caller import CALLS, WebrtcCaller, call_id_of, loud_seconds, post
from websockets.exceptions import ConnectionClosedOK

AGENTS_SDK = ROOT / "target/agents-realtime/openai-realtime-agents.umd.js"
FRANCE = "What is the capital of France?"
PAGE = "https://ours.example"
TRANSCRIBED = {"input": {"transcription": {}}}
# Long enough to be still playing when a slow machine has weighed an interruption.
LONG_REPLY = {"instructions": "", "max_output_tokens": 100}
# The tiny thinker's answer about a capital rambles after this many.
SENTENCE = 7


@pytest.fixture
def ring():
    """Makes callers that have an offer, and have not yet sent it."""

    def make(**options):
        caller = WebrtcCaller(**options)
        stack.callback(caller.socket.close)
        return caller

    with contextlib.ExitStack() as stack:
        yield make


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    config = tmp_path_factory.mktemp("keyed") / "config.toml"
    settings = f'[hearing]\nmodel = "openai/whisper-base"\n[server]\napi_keys = ["{KEY}", "{OTHER_KEY}"]'
    config.write_text((ROOT / "configs/tiny.toml").read_text().replace("[server]", settings))
    with serving(config) as server:
        yield server


class Router(threading.Thread):
    """Forwards a UDP port to the server's, as a NAT does. `copies` says what arrives of a caller's datagram."""

    def __init__(self):
        super().__init__(daemon=True)
        self.outer, self.inner = (socket.socket(type=socket.SOCK_DGRAM) for _ in range(2))
        self.outer.bind(("127.0.0.2", 0))
        self.port, self.is_open = self.outer.getsockname()[1], True
        self.copies = lambda datagram: [datagram]

    def lead_to(self, server):
        self.inner.connect(("127.0.0.1", int(server.address.rpartition(":")[2])))
        self.start()

    def run(self):
        with self.outer, self.inner, contextlib.suppress(ConnectionRefusedError):
            while self.is_open:
                ready = select.select([self.outer, self.inner], [], [], 0.1)[0]
                if self.outer in ready:
                    datagram, caller = self.outer.recvfrom(2048)
                    for copy in self.copies(datagram):
                        self.inner.send(copy)
                if self.inner in ready:
                    self.outer.sendto(self.inner.recv(2048), caller)


@pytest.fixture
def router():
    router = Router()
    yield router
    router.is_open = False


def candidates(answer):
    return [(host, int(port)) for host, port in re.findall(r"a=candidate:\S+ 1 udp \d+ (\S+) (\d+)", answer)]


def buffer_events(events):
    kinds = [(*event["type"].split(".", 1), event.get("response_id")) for event in events]
    return [(what, response_id) for subject, what, response_id in kinds if subject == "output_audio_buffer"]


def heard_to_its_end(caller):
    """The events until a reply has been played, and its sound, of which aiortc holds some back for a while."""
    before = len(caller.heard())
    events = caller.until("output_audio_buffer.stopped")
    wait_for_silence(caller)
    return events, caller.heard()[before:]


def wait_for_silence(caller):
    start, deadline = len(caller.heard()), time.monotonic() + PATIENCE
    while len(caller.heard()) < start + 2 * RATE or loud_seconds(caller.heard()[-RATE:]):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def ending(sideband):
    """A sideband's last events, and the reason that it was closed with."""
    events = []
    with pytest.raises(ConnectionClosedOK) as closed:
        while True:
            events.append(json.loads(sideband.socket.recv(PATIENCE)))
    return events, closed.value.rcvd.reason


def wait_until_closed(caller):
    with pytest.raises(EOFError):
        while True:
            caller.receive()


def error_of(response):
    return response.status_code, response.json()["error"]["code"]


def test_a_spoken_turn_is_answered_on_the_track_and_not_in_events(server, ring):
    caller, timeouts = ring().dial(server), metrics(server)["refusals_total peer_timeout"]
    # The formats of a session are those of a WebSocket, and leave the track as it is.
    telephone = {"format": {"type": "audio/pcmu"}}
    caller.update(audio={"input": TRANSCRIBED["input"] | telephone, "output": telephone}, max_output_tokens=SENTENCE)
    caller.say(turn("france"))
    events, sound = heard_to_its_end(caller)
    assert words(of_type(events, "transcription.completed")[0]["transcript"]) == words(FRANCE)
    response_id = of_type(events, "response.done")[0]["response"]["id"]
    assert buffer_events(events) == [("started", response_id), ("stopped", response_id)]
    assert "Paris" in text_of(events) and words(transcribe(server, sound)) == words(text_of(events))
    assert not of_type(events, "audio.delta")
    caller.socket.close()
    wait_until_idle(server)
    assert metrics(server)["refusals_total peer_timeout"] == timeouts


def test_a_barge_in_stops_the_sound_and_history_keeps_what_was_heard(server, ring, call):
    # A recogniser may invent the end of a sentence that is cut off, so the words are timed in the whole story.
    listener = call(session=LONG_REPLY)
    with listener.socket:
        uncut = listener.ask(STORY)
    timed = upload(server, unpcm(audio_of(uncut)), timestamp_granularities=["word"]).words
    caller = ring().dial(server)
    caller.update(**LONG_REPLY, audio={"input": {"turn_detection": {"type": "server_vad", "create_response": False}}})
    story = caller.ask(STORY)
    response = story[-1]["response"]
    caller.wait_until_heard(1.5)
    caller.say(speech("interruption"))
    cut = caller.next("conversation.item.truncated")
    wait_for_silence(caller)
    assert buffer_events(caller.events) == [("started", response["id"]), ("cleared", response["id"])]

    item_id, sound = response["output"][0]["id"], caller.heard()
    kept, told, heard = words(caller.remembered(item_id)), words(text_of(story)), words(transcribe(server, sound))
    assert cut["item_id"] == item_id and 3 < len(kept) < len(told) and kept == told[: len(kept)]
    assert told == words(text_of(uncut)) and heard[:3] == kept[:3]
    # Opus takes a few of the faintest frames below the threshold.
    played = loud_seconds(audio_of(uncut)[: 48 * cut["audio_end_ms"]])
    assert loud_seconds(sound) == pytest.approx(played, rel=0.06, abs=0.2)
    # The last word may be cut in two, and the recogniser may join or split another.
    assert abs(len(kept) - sum(word.start < cut["audio_end_ms"] / 1000 for word in timed)) <= 2

    # Nothing of the story is left to play before the next reply.
    question = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": FRANCE}]}
    caller.send("response.create", response={"input": [question], "max_output_tokens": SENTENCE})
    events, sound = heard_to_its_end(caller)
    assert words(transcribe(server, sound)) == words(text_of(events)) != []


@pytest.mark.parametrize("is_written", [False, True])
def test_a_client_that_clears_the_output_is_told_once_and_history_is_cut(server, ring, is_written):
    caller = ring().dial(server)
    caller.update(instructions="", max_output_tokens=60 if is_written else 400)
    caller.write(STORY)
    caller.send("response.create")
    response_id = caller.next("output_audio_buffer.started")["response_id"]
    if is_written and caller.open_responses:
        caller.until("response.done")
    caller.send("output_audio_buffer.clear")
    cut = caller.next("conversation.item.truncated")
    wait_for_silence(caller)
    assert len(caller.remembered(cut["item_id"])) < len(text_of(caller.events))
    assert buffer_events(caller.events) == [("started", response_id), ("cleared", response_id)]
    assert loud_seconds(caller.heard()) < cut["audio_end_ms"] / 1000 + 0.2


def test_the_sdk_posts_an_offer_with_a_session_and_a_caller_pushes_to_talk(server, ring):
    caller = ring()
    audio = {"input": {"turn_detection": None, "transcription": {}}}
    session = {"type": "realtime", "instructions": "Be brief.", "audio": audio}
    caller.accept(sdk(server, "any").realtime.calls.create(sdp=caller.offer, session=session).response)
    assert caller.session["instructions"] == "Be brief." and not caller.session["audio"]["input"]["turn_detection"]
    caller.send("input_audio_buffer.clear")
    caller.next("input_audio_buffer.cleared")
    caller.say(turn("japan"))
    while not caller.socket.microphone.waiting.empty():
        time.sleep(0.05)
    caller.send("input_audio_buffer.commit")
    assert "Japan" in caller.next("transcription.completed")["transcript"]


def test_a_bad_event_gets_an_error_and_the_call_goes_on(server, ring):
    caller = ring()
    caller.offer = re.sub(r"max-message-size:\d+", "max-message-size:65536", caller.offer)
    caller.dial(server)
    for message, code in [("{", "invalid_json"), (b"\xff\x00", "invalid_json"), ('{"type": "no"}', "unknown_event")]:
        caller.socket.send(message)
        assert caller.next("error")["error"]["code"] == code
    # This comes back larger than the offer allows.
    caller.send("session.update", session={"type": "realtime", "instructions": "word " * 20_000})
    assert caller.next("error")["error"]["code"] == "event_too_large"
    assert caller.update(instructions="word " * 10_000)["instructions"] == "word " * 10_000


def test_a_page_of_another_origin_calls_with_an_ephemeral_key(keyed, ring):
    asked = {"Origin": PAGE, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    leave = httpx.options(keyed.http + CALLS, headers=asked, trust_env=False).raise_for_status().headers
    assert (leave["Access-Control-Allow-Origin"], leave["Access-Control-Allow-Headers"]) == (PAGE, "authorization")

    caller = ring()
    for key in [None, "wrong", "ek_" + "A" * 100]:
        refused = post(keyed, key=key, headers={"Origin": PAGE}, content=caller.offer)
        assert error_of(refused) == (401, "invalid_api_key") and refused.headers["Access-Control-Allow-Origin"] == PAGE
    secret = sdk(keyed, KEY).realtime.client_secrets.create(session={"type": "realtime", "instructions": "Be kind."})
    answer = post(keyed, key=secret.value, headers={"Origin": PAGE}, content=caller.offer)
    assert answer.headers["Access-Control-Expose-Headers"] == "Location"
    assert caller.accept(answer).session["instructions"] == "Be kind."


def test_only_the_key_behind_a_call_may_join_it_or_hang_it_up(keyed, ring, call):
    secret = sdk(keyed, KEY).realtime.client_secrets.create().value
    caller = ring().dial(keyed, key=secret)
    for key, status in [(secret, 401), (OTHER_KEY, 404)]:
        join = functools.partial(call, keyed, query=f"call_id={caller.call_id}", headers=bearer(key))
        assert refusal(join)[0] == post(keyed, f"{CALLS}/{caller.call_id}/hangup", key).status_code == status
    assert caller.sync() == []
    sideband = call(keyed, query=f"call_id={caller.call_id}", headers=bearer(KEY))
    sdk(keyed, KEY).realtime.calls.hangup(caller.call_id)
    assert ending(sideband)[1] == "hangup"
    wait_until_closed(caller)
    with pytest.raises(openai.NotFoundError):
        sdk(keyed, KEY).realtime.calls.hangup(caller.call_id)


def test_a_sideband_follows_and_steers_a_call_which_outlives_it(server, ring, call):
    caller = ring().dial(server)
    sideband = call(query=f"call_id={caller.call_id}")
    assert sideband.next("session.created")["session"]["id"] == caller.session["id"]
    sideband.write(FRANCE)
    sideband.send("response.create", response={"max_output_tokens": SENTENCE})
    events, sound = heard_to_its_end(caller)
    followed = sideband.until("output_audio_buffer.stopped")
    assert [event["type"] for event in followed] == [event["type"] for event in events]
    assert "Paris" in text_of(followed) and "Paris" in transcribe(server, sound)
    sideband.socket.close()

    others = [call(query=f"call_id={caller.call_id}") for _ in range(7)]
    caller.update(instructions="Be brief.")
    assert {other.next("session.updated")["session"]["instructions"] for other in others} == {"Be brief."}
    others.append(call(query=f"call_id={caller.call_id}"))
    assert "8 sideband sockets" in refusal(lambda: call(query=f"call_id={caller.call_id}"))[1]
    assert refusal(lambda: call(query=f"call_id={caller.session['id']}"))[0] == 404
    caller.socket.close()
    assert {ending(other)[1] for other in others} == {"disconnected"}
    wait_until_idle(server)


def test_a_greeting_that_is_asked_for_before_the_caller_connects_is_heard_whole_and_can_be_cleared(server, ring, call):
    def greeted():
        caller = ring()
        answer = post(server, content=caller.offer)
        sideband = call(query=f"call_id={call_id_of(answer)}")
        greeting = text_of(sideband.ask(FRANCE, max_output_tokens=SENTENCE))
        return caller, answer, greeting, sideband

    caller, answer, greeting, _ = greeted()
    caller.accept(answer).until("output_audio_buffer.stopped")
    wait_for_silence(caller)
    assert words(transcribe(server, caller.heard())) == words(greeting)

    caller, answer, _, sideband = greeted()
    # By now a player that had started at once would have finished.
    time.sleep(4)
    sideband.send("output_audio_buffer.clear")
    cut = sideband.next("conversation.item.truncated")
    wait_for_silence(caller.accept(answer))
    assert cut["audio_end_ms"] == 0 and not loud_seconds(caller.heard())


def test_the_beta_routes_make_keys_and_take_calls_in_that_dialect(keyed, ring):
    beta = sdk(keyed, KEY).beta.realtime
    lifetime = {"expires_after": {"anchor": "created_at", "seconds": 3000}}
    session = beta.sessions.create(instructions="Be brief.", modalities=["text"], client_secret=lifetime)
    assert session.modalities == ["text"] and session.client_secret.expires_at > time.time() + 2000
    caller = ring(dialect="beta").dial(keyed, "/v1/realtime?model=gpt-realtime", session.client_secret.value)
    assert (caller.session["instructions"], caller.session["modalities"]) == ("Be brief.", ["text"])
    assert of_type(caller.ask(FRANCE), "response.text.delta")

    session = beta.transcription_sessions.create(input_audio_transcription={"language": "en"})
    # The SDK has no type for this session's first event.
    caller = ring(dialect=None).dial(keyed, "/v1/realtime", session.client_secret.value)
    assert caller.events[0]["type"] == "transcription_session.created"
    assert caller.session["input_audio_transcription"]["language"] == "en"
    caller.say(turn("spain"))
    assert "Spain" in caller.next("transcription.completed")["transcript"]
    assert not of_type(caller.events + caller.sync(), "response.created")
    assert error_of(post(keyed, "/v1/realtime/sessions", KEY, content="[")) == (400, "invalid_json")
    assert post(keyed, "/v1/realtime/sessions", session.client_secret.value).status_code == 401


def test_a_bad_offer_is_refused_with_its_cause_and_holds_nothing(server, ring):
    offer = ring().offer
    without = lambda start: re.sub(f"{start}.*\n", "", offer)  # noqa: E731
    unusable = [b"", b"hello", b"\xff\xfe", "{}", offer[:100], offer + "a=x\r\n" * 20_000]
    unusable += [offer.replace("opus/", "other/"), without("a=fingerprint"), without("a=ice-pwd")]
    for body in unusable:
        assert error_of(post(server, content=body)) == (400, "invalid_offer"), body
    for form, code in [
        ({"session": "{}"}, "invalid_offer"),
        ({"sdp": offer, "session": "{"}, "invalid_json"),
        ({"sdp": offer, "session": json.dumps({"audio": {"output": {"voice": "nobody"}}})}, "invalid_voice"),
        ({"sdp": offer, "other": ""}, "invalid_value"),
    ]:
        assert error_of(post(server, files={name: (None, text) for name, text in form.items()})) == (400, code)
    assert post(server, headers={"Content-Type": "multipart/form-data"}, content=offer).status_code == 400

    lines = offer.splitlines(keepends=True)
    for index, change in itertools.product(range(len(lines)), ["", "{0}{0}", "{1}"]):
        changed = change.format(lines[index], re.sub(r"\d+", "0", lines[index]))
        answer = post(server, content="".join([*lines[:index], changed, *lines[index + 1 :]]))
        if answer.status_code == 201:
            post(server, answer.headers["Location"] + "/hangup").raise_for_status()
        else:
            assert error_of(answer) == (400, "invalid_offer")
    wait_until_idle(server)


def test_a_caller_behind_a_public_address_is_heard_over_a_bad_line(start_server, ring, router):
    server = start_server(f'[webrtc]\npublic_address = "127.0.0.2:{router.port}"')
    router.lead_to(server)
    caller = ring()
    answer = post(server, content=caller.offer)
    assert candidates(answer.text) == [("127.0.0.2", router.port)]
    caller.accept(answer).update(audio=TRANSCRIBED, output_modalities=["text"])
    chance, numbers, late = random.Random(1), itertools.count(), []

    def spoil(datagram):
        """Of every 20, one is lost, one is overtaken and one comes twice. Another is followed by damaged copies."""
        match next(numbers) % 20:
            case 0:
                return []
            case 5:
                return late.append(datagram) or []
            case 6:
                return [datagram, late.pop()]
            case 10:
                return [datagram, datagram]
            case 15:
                junk = [bytes([first]) + chance.randbytes(60) for first in (0, 22, 23, 128, 255)]
                return [datagram, datagram[:13], b"", *junk]
        return [datagram]

    router.copies = spoil
    caller.say(turn("france"))
    assert words(caller.next("transcription.completed")["transcript"]) == words(FRANCE)
    assert "Paris" in text_of(caller.until("response.done")) and next(numbers) > 100


def test_a_peer_that_never_connects_or_that_vanishes_gets_a_clear_end(start_server, ring, call, router):
    server = start_server(f'[server]\npeer_timeout_s = 5\n[webrtc]\npublic_address = "127.0.0.2:{router.port}"')
    router.lead_to(server)
    caller, offer = ring().dial(server), ring().offer
    caller.update(**LONG_REPLY)
    caller.write(STORY)
    caller.send("response.create")
    caller.until("output_audio_buffer.started")
    absent = call_id_of(post(server, content=offer))
    sidebands = {"did not connect to UDP 127.0.0.2": absent, "nothing came from the caller": caller.call_id}
    sidebands = {cause: call(server, query=f"call_id={call_id}") for cause, call_id in sidebands.items()}
    assert metrics(server)["actors webrtc"] == 2
    router.copies = lambda datagram: []
    for cause, sideband in sidebands.items():
        error = ending(sideband)[0][-1]["error"]
        assert error["code"] == "peer_timeout" and cause in error["message"]
    wait_until_idle(server)
    assert metrics(server)["refusals_total peer_timeout"] == 2


def test_a_peer_whose_certificate_is_not_the_one_in_its_offer_is_dropped(server, ring, call):
    caller = ring()
    answer = post(server, content=re.sub(r"(?<=[ :])[0-9A-F]{2}(?=:[0-9A-F]{2}:)", "00", caller.offer))
    sideband = call(query=f"call_id={call_id_of(answer)}")
    caller.socket.connect(answer.text)
    assert ending(sideband)[0][-1]["error"]["code"] == "connection_failed"
    wait_until_idle(server)


def test_a_server_that_is_stopped_plays_its_reply_out_and_then_hangs_up(start_server, ring, call):
    server = start_server("", dies=True)
    caller = ring().dial(server)
    sideband = call(server, query=f"call_id={caller.call_id}")
    told = text_of(caller.ask(FRANCE, max_output_tokens=SENTENCE))
    server.process.terminate()
    wait_until_closed(caller)
    assert ending(sideband)[1] == "server_shutdown" and server.process.wait(PATIENCE) == 0
    assert "Paris" in told and loud_seconds(caller.heard()) > 1


def test_a_server_names_the_address_that_it_was_reached_at_or_takes_no_calls(server, start_server, ring):
    offer, (host, port) = ring().offer, server.address.split(":")
    answer = post(server, content=offer.replace("\r\n", "\n").strip())
    assert answer.headers["Content-Type"] == "application/sdp" and candidates(answer.text) == [(host, int(port))]
    post(server, answer.headers["Location"] + "/hangup").raise_for_status()
    refused = post(start_server("[webrtc]\nenabled = false"), content=offer)
    assert refused.status_code == 404 and "webrtc.enabled" in refused.json()["error"]["message"]


# The SDK is given a microphone that the test can speak into, and all that it plays is recorded.
AGENT = """async ({ baseUrl, apiKey, rate }) => {
    const { OpenAIRealtimeWebRTC, RealtimeAgent, RealtimeSession } = OpenAIAgentsRealtime;
    const context = new AudioContext({ sampleRate: rate });
    const microphone = context.createMediaStreamDestination();
    // Without a source that never ends, the track would stop between turns.
    const silence = new ConstantSourceNode(context, { offset: 0 });
    silence.connect(microphone);
    silence.start();
    window.say = async (wav) => {
        const bytes = Uint8Array.from(atob(wav), (letter) => letter.charCodeAt(0));
        const source = new AudioBufferSourceNode(context, { buffer: await context.decodeAudioData(bytes.buffer) });
        source.connect(microphone);
        source.start();
    };
    // As an application would, so that the browser offers its own addresses.
    await navigator.mediaDevices.getUserMedia({ audio: true });
    const audioElement = new Audio();
    const transport = new OpenAIRealtimeWebRTC({ baseUrl, audioElement, mediaStream: microphone.stream });
    const agent = new RealtimeAgent({ name: "Guide", instructions: "Be brief." });
    window.session = new RealtimeSession(agent, { transport });
    Object.assign(window, { events: [], errors: [], heard: [] });
    session.on("transport_event", (event) => events.push(event));
    session.on("error", (error) => errors.push(JSON.stringify(error)));
    await session.connect({ apiKey });
    const recorder = context.createScriptProcessor(16384, 1, 1);
    recorder.onaudioprocess = ({ inputBuffer }) => heard.push(...inputBuffer.getChannelData(0));
    context.createMediaStreamSource(audioElement.srcObject).connect(recorder).connect(context.destination);
}"""


@pytest.fixture
def page(tmp_path):
    """A page with the SDK loaded, from an origin that is not the server's."""
    shutil.copy(AGENTS_SDK, tmp_path / "sdk.js")
    (tmp_path / "index.html").write_text('<meta charset="utf-8"><script src="sdk.js"></script>')
    files = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    flags = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream", "--disable-background-networking"]
    flags += ["--autoplay-policy=no-user-gesture-required"]
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), files) as site, sync_playwright() as playwright:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
        page.goto(f"http://127.0.0.1:{site.server_port}/")
        yield page
        site.shutdown()


def test_the_agents_sdk_in_chromium_holds_a_spoken_turn_with_a_barge_in(keyed, server, page, tmp_path, call):
    def say(samples):
        soundfile.write(tmp_path / "speech.wav", samples, RATE)
        page.evaluate("(wav) => say(wav)", base64.b64encode((tmp_path / "speech.wav").read_bytes()).decode())

    def wait_for(ending, count=1):
        return eventually(page, lambda: of_type(page.evaluate("events"), ending)[count - 1 :])[0]

    def recorded():
        return pcm([float(sample) for sample in page.evaluate("heard.join()").split(",") if sample])

    session = {"type": "realtime", "max_output_tokens": SENTENCE}
    secret = sdk(keyed, KEY).realtime.client_secrets.create(session=session).value
    page.evaluate(AGENT, {"baseUrl": keyed.http + CALLS, "apiKey": secret, "rate": RATE})
    say(turn("france"))
    wait_for("output_audio_buffer.stopped")
    assert "France" in wait_for("transcription.completed")["transcript"]
    length = page.evaluate("heard.length")
    page.wait_for_function(f"heard.length > {length + 2 * RATE}")
    assert "Paris" in transcribe(server, recorded())

    update = {"type": "session.update", "session": {"type": "realtime", **LONG_REPLY}}
    page.evaluate("(event) => session.transport.sendEvent(event)", update)
    page.evaluate("(text) => session.sendMessage(text)", STORY)
    story = wait_for("output_audio_buffer.started", 2)["response_id"]
    say([*silence(1), *speech("interruption")])
    cut = wait_for("conversation.item.truncated")
    assert wait_for("output_audio_buffer.cleared")["response_id"] == story and cut["audio_end_ms"] > 0
    assert wait_for("output_audio_buffer.started", 3)["response_id"] != story

    # The SDK fetches a truncated item again, so its own history holds only what was heard.
    told = text_of([event for event in page.evaluate("events") if event.get("response_id") == story])
    find = "(id) => session.history.find((item) => item.itemId == id).content[0].transcript"
    eventually(page, lambda: len(page.evaluate(find, cut["item_id"])) < len(told))
    assert told.startswith(page.evaluate(find, cut["item_id"])) and page.evaluate("errors") == []

    sideband = call(keyed, query=f"call_id={page.evaluate('session.transport.callId')}", headers=bearer(KEY))
    page.evaluate("session.close()")
    events, reason = ending(sideband)
    assert reason == "disconnected" and not of_type(events, "error")
