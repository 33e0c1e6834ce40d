"""A client that checks every OpenAI event against the SDK's types, and every response against the rules of order."""

import base64
import json
import re
import subprocess
from pathlib import Path

import numpy as np
import soundfile
import soxr
from openai.types.beta.realtime import RealtimeServerEvent as BetaEvent
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter
from websockets.sync.client import connect

ROOT = Path(__file__).parents[2]
BINARY = ROOT / "target/release/antiphon"
SPEECH = ROOT / "tests/fixtures/speech"
TYPES = {"ga": TypeAdapter(RealtimeServerEvent), "beta": TypeAdapter(BetaEvent)}
RATE = 24_000
PATIENCE = 60
STORY = "Describe, in five long sentences, what happens on a farm during one year."


def speech(name, rate=RATE):
    return soxr.resample(*soundfile.read(SPEECH / f"{name}.flac", dtype="float32"), rate)


def say(text, file):
    """The same recording every time. With the voice's usual randomness, some takes are misheard."""
    subprocess.run([BINARY, "say", text, "-o", file, "--config", ROOT / "configs/tiny.toml"], check=True)


def silence(seconds, rate=RATE):
    return np.zeros(int(seconds * rate), np.float32)


def turn(name, rate=RATE):
    """With enough silence around it to be a whole turn."""
    return np.concatenate([silence(0.3, rate), speech(name, rate), silence(1, rate)])


def pcm(samples):
    return (np.clip(samples, -1, 1) * 32767).astype("<i2").tobytes()


def unpcm(data):
    return np.frombuffer(data, "<i2").astype(np.float32) / 32768


def ffmpeg(data, source, target):
    """Converts between raw formats, each given as a name and a rate."""
    command = f"ffmpeg -v error -f {source[0]} -ar {source[1]} -i - -f {target[0]} -ar {target[1]} -".split()
    return subprocess.run(command, input=data, capture_output=True, check=True).stdout


def words(text):
    return re.findall(r"[a-z0-9']+", text.lower())


def of_type(events, ending):
    return [event for event in events if event["type"].endswith(ending)]


def audio_of(events):
    return b"".join(base64.b64decode(event["delta"]) for event in of_type(events, "audio.delta"))


def text_of(events):
    return "".join(event["delta"] for event in of_type(events, ("transcript.delta", "text.delta")))


class Caller:
    def __init__(self, server, dialect="ga", query="model=gpt-realtime", headers=None, session=None, **options):
        self.dialect = dialect
        self.socket = connect(f"{server.url}?{query}", additional_headers=headers, max_size=None, **options)
        self.events = []
        self.open_responses = set()
        if session is not None:
            self.update(**session)

    def send(self, kind, **fields):
        self.socket.send(json.dumps({"type": kind, **fields}))

    def receive(self):
        event = json.loads(self.socket.recv(PATIENCE))
        if self.dialect in TYPES:
            TYPES[self.dialect].validate_python(event)
        if event["type"] == "response.created":
            self.open_responses.add(event["response"]["id"])
        elif event["type"] == "response.done":
            self.open_responses.remove(event["response"]["id"])
        elif event["type"].startswith("response.") and "response_id" in event:
            assert event["response_id"] in self.open_responses, f"stale output: {event['type']}"
        self.events.append(event)
        return event

    def until(self, ending):
        """The events up to and including the first whose type ends like this. Any other error fails the test."""
        events = [self.receive()]
        while not events[-1]["type"].endswith(ending):
            assert events[-1]["type"] != "error", events[-1]
            events.append(self.receive())
        return events

    def next(self, ending):
        return self.until(ending)[-1]

    def update(self, **session):
        self.send("session.update", session={"type": "realtime", **session} if self.dialect == "ga" else session)
        return self.next("session.updated")["session"]

    def sync(self):
        """The events that everything sent so far has caused at once: commands are answered in order."""
        self.send("conversation.item.retrieve", item_id="none", event_id="sync")
        events = self.until("error")
        assert events[-1]["error"]["event_id"] == "sync", events[-1]
        return events[:-1]

    def append(self, audio, size=4800, **fields):
        data = audio if isinstance(audio, bytes) else pcm(audio)
        for start in range(0, len(data), size):
            self.send(
                "input_audio_buffer.append", audio=base64.b64encode(data[start : start + size]).decode(), **fields
            )

    def write(self, text, **fields):
        item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}
        self.send("conversation.item.create", item=item | fields.pop("item", {}), **fields)

    def ask(self, text, **response):
        self.write(text)
        self.send("response.create", response=response)
        return self.until("response.done")

    def remembered(self, item_id):
        self.send("conversation.item.retrieve", item_id=item_id)
        return self.next("item.retrieved")["item"]["content"][0]["transcript"]


def transcribe(server, audio):
    """Through a transcription-only session, from PCM at 24 kHz."""
    caller = Caller(server, session={"type": "transcription", "audio": {"input": {"turn_detection": None}}})
    with caller.socket:
        caller.append(audio)
        caller.send("input_audio_buffer.commit")
        return caller.next("transcription.completed")["transcript"]
