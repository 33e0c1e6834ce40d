"""Twilio's side of a call, as https://www.twilio.com/docs/voice/media-streams/websocket-messages describes it."""

import base64
import contextlib
import itertools
import json
import math
import queue
import threading
import time
import uuid
from collections import deque

from caller import PATIENCE, ROOT, ffmpeg, pcm, turn
from conftest import serving
from twilio.request_validator import RequestValidator
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

TOKEN = "0123456789abcdef0123456789abcdef"
# Only ever signed, and never reached.
PUBLIC = "voice.example.invalid/phone"
STREAM = "/v1/twilio/stream"
LINE_RATE = 8000
FRAME = LINE_RATE // 50
QUIET = b"\xff"
FORMAT = {"encoding": "audio/x-mulaw", "sampleRate": LINE_RATE, "channels": 1}
SPEECH = (
    "In spring the farmer plants wheat and barley in the long field behind the house. In summer the children help to "
    "gather hay for the horses. In autumn the whole village comes to pick apples and to press them. In winter the "
    "family mends fences, feeds the sheep, and waits beside the fire for the snow to melt. Then the swallows return "
    "to the barn, the river runs high under the old bridge, and the work of another year begins."
)


def serving_telephones(folder, tables="", **options):
    """The tiny profile. `tables` may begin with more keys of its [twilio] table."""
    config = folder / "config.toml"
    own = f'[hearing]\nmodel = "openai/whisper-base"\n[twilio]\npublic_url = "https://{PUBLIC}"\n'
    config.write_text(f"{(ROOT / 'configs/tiny.toml').read_text()}{own}{tables}")
    return serving(config, **options)


def signed(url, form=None, token=TOKEN):
    return {"X-Twilio-Signature": RequestValidator(token).compute_signature(url, form or {})}


def open_stream(server, headers=None):
    headers = signed(f"wss://{PUBLIC}{STREAM}") if headers is None else headers
    return connect(f"ws://{server.address}{STREAM}", additional_headers=headers, open_timeout=PATIENCE)


def start_message(**fields):
    stream, call = (prefix + uuid.uuid4().hex for prefix in ("MZ", "CA"))
    start = {"accountSid": "AC" + "0" * 32, "streamSid": stream, "callSid": call, "tracks": ["inbound"]}
    start |= {"mediaFormat": FORMAT, "customParameters": {}} | fields
    return {"event": "start", "sequenceNumber": "1", "start": start, "streamSid": stream}


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def skip_to(sideband, kind):
    """For one that has joined within a response, and so cannot check the order of its events."""
    while json.loads(sideband.socket.recv(PATIENCE))["type"] != kind:
        pass


class Phone:
    """Every 20 ms it sends a frame, and plays one of those that it has been sent.

    Its playback sticks after `sticks_at_ms` until it is cleared or resumed, so that only marks can tell what was heard.
    """

    def __init__(self, server, sticks_at_ms=math.inf, **parameters):
        self.socket, start = open_stream(server), start_message(customParameters=parameters)
        self.stream_sid, self.call_sid = start["streamSid"], start["start"]["callSid"]
        self.numbers, self.microphone = itertools.count(2), queue.SimpleQueue()
        # Samples, and the names of marks.
        self.waiting, self.most_played = deque(), sticks_at_ms * LINE_RATE / 1000
        self.played, self.echoed_ms, self.cleared_ms = bytearray(), [], []
        self.fault = None
        self.socket.send(json.dumps({"event": "connected", "protocol": "Call", "version": "1.0.0"}))
        self.socket.send(json.dumps(start))
        self.thread = threading.Thread(target=self.run, daemon=True)
        self.thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ConnectionClosed):
            self.send("stop", callSid=self.call_sid)
        self.socket.close()
        self.thread.join(PATIENCE)
        assert self.fault is None, self.fault

    def send(self, event, **body):
        number = str(next(self.numbers))
        self.socket.send(
            json.dumps({"event": event, "sequenceNumber": number, "streamSid": self.stream_sid, event: body})
        )

    def say(self, name):
        sound = ffmpeg(pcm(turn(name, LINE_RATE)), ("s16le", LINE_RATE), ("mulaw", LINE_RATE))
        for start in range(0, len(sound), FRAME):
            self.microphone.put(sound[start : start + FRAME].ljust(FRAME, QUIET))

    def press(self, digit):
        self.send("dtmf", track="inbound_track", digit=digit)

    def resume(self):
        self.most_played = math.inf

    @property
    def played_ms(self):
        return len(self.played) * 1000 // LINE_RATE

    def heard(self, rate, since_ms=0):
        """As 16-bit PCM, with no pauses."""
        return ffmpeg(bytes(self.played[since_ms * LINE_RATE // 1000 :]), ("mulaw", LINE_RATE), ("s16le", rate))

    def run(self):
        began = time.monotonic()
        try:
            for chunk in itertools.count(1):
                payload = base64.b64encode(QUIET * FRAME if self.microphone.empty() else self.microphone.get())
                timing = {"chunk": str(chunk), "timestamp": str(20 * (chunk - 1))}
                self.send("media", track="inbound", payload=payload.decode(), **timing)
                self.play(min(len(self.played) + FRAME, self.most_played))
                with contextlib.suppress(TimeoutError):
                    while True:
                        self.obey(json.loads(self.socket.recv(max(0, began + chunk / 50 - time.monotonic()))))
        except ConnectionClosed:
            pass
        except Exception as fault:
            self.fault = fault

    def play(self, until):
        while self.waiting and (isinstance(self.waiting[0], str) or len(self.played) < until):
            if isinstance(first := self.waiting.popleft(), str):
                self.echoed_ms.append(self.played_ms)
                self.send("mark", name=first)
            else:
                self.played.append(first)

    def obey(self, message):
        assert message.pop("streamSid") == self.stream_sid
        match message:
            case {"event": "media", "media": {"payload": str(payload)}}:
                self.waiting.extend(base64.b64decode(payload, validate=True))
            case {"event": "mark", "mark": {"name": str(name)}}:
                self.waiting.append(name)
            case {"event": "clear"}:
                # Twilio echoes the marks of the sound that it drops.
                for name in (each for each in self.waiting if isinstance(each, str)):
                    self.send("mark", name=name)
                self.waiting.clear()
                self.resume()
                self.cleared_ms.append(self.played_ms)
            case _:
                raise AssertionError(f"Twilio takes no such message: {message}")
