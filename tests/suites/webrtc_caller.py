"""A caller over WebRTC, made with aiortc: `Caller`'s methods on the data channel, with a microphone and a speaker."""

import asyncio
import contextlib
import fractions
import queue
import threading
import time

import aioice.ice
import av
import httpx
import numpy as np
from aiortc import MediaStreamTrack, RTCConfiguration, RTCPeerConnection, RTCSessionDescription
from aiortc.mediastreams import MediaStreamError
from caller import PATIENCE, RATE, Caller, pcm

CALLS = "/v1/realtime/calls"
FRAME = RATE // 50
HTTP = httpx.Client(trust_env=False, timeout=PATIENCE, headers={"Connection": "close"})

# Left to itself it takes every interface but loopback.
aioice.ice.get_host_addresses = lambda use_ipv4, use_ipv6: ["127.0.0.1"]

LOOP = asyncio.new_event_loop()
threading.Thread(target=LOOP.run_forever, daemon=True).start()


def run(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, LOOP).result(PATIENCE)


def post(server, path=CALLS, key=None, headers=None, **options):
    headers = ({"Authorization": f"Bearer {key}"} if key else {}) | (headers or {})
    return HTTP.post(server.http + path, headers=headers, **options)


def call_id_of(response):
    return response.headers["Location"].rpartition("/")[2]


class Microphone(MediaStreamTrack):
    """Sends what it has been given at the speed of speech, and otherwise silence."""

    kind = "audio"

    def __init__(self):
        super().__init__()
        self.waiting = queue.SimpleQueue()
        self.started, self.samples = None, 0

    async def recv(self):
        self.started = self.started or time.monotonic()
        await asyncio.sleep(self.started + self.samples / RATE - time.monotonic())
        frame = av.AudioFrame(format="s16", layout="mono", samples=FRAME)
        frame.planes[0].update((b"" if self.waiting.empty() else self.waiting.get()).ljust(2 * FRAME, b"\0"))
        frame.sample_rate, frame.pts, frame.time_base = RATE, self.samples, fractions.Fraction(1, RATE)
        self.samples += FRAME
        return frame


class Connection:
    """To a `Caller` it is a WebSocket. Once the channel has closed, `recv` raises `EOFError`."""

    def __init__(self):
        self.microphone, self.messages, self.heard = Microphone(), queue.SimpleQueue(), bytearray()
        self.offer = run(self._offer())

    async def _offer(self):
        self.peer = RTCPeerConnection(RTCConfiguration(iceServers=[]))
        self.peer.addTrack(self.microphone)
        self.peer.on("track", self._listen)
        self.channel, self.opened = self.peer.createDataChannel("oai-events"), threading.Event()
        self.channel.on("open", self.opened.set)
        self.channel.on("message", self.messages.put)
        self.channel.on("close", lambda: self.messages.put(None))
        await self.peer.setLocalDescription(await self.peer.createOffer())
        return self.peer.localDescription.sdp

    async def _listen(self, track):
        resampler = av.AudioResampler("s16", "mono", RATE)
        with contextlib.suppress(MediaStreamError):
            while True:
                for frame in resampler.resample(await track.recv()):
                    self.heard += frame.to_ndarray().tobytes()

    def connect(self, answer):
        run(self.peer.setRemoteDescription(RTCSessionDescription(answer, "answer")))

    def accept(self, answer):
        self.connect(answer)
        assert self.opened.wait(PATIENCE), "the data channel did not open"

    def send(self, text):
        LOOP.call_soon_threadsafe(self.channel.send, text)

    def recv(self, seconds):
        if (message := self.messages.get(timeout=seconds)) is None:
            raise EOFError
        return message

    def close(self):
        run(self.peer.close())


class WebrtcCaller(Caller):
    """It has an `offer` from the start. `dial` posts that, or `accept` takes the response to a test's own request."""

    def __init__(self, dialect="ga"):
        self.dialect, self.socket, self.events, self.open_responses = dialect, Connection(), [], set()
        self.offer = self.socket.offer

    def dial(self, server, path=CALLS, key=None):
        return self.accept(post(server, path, key, {"Content-Type": "application/sdp"}, content=self.offer))

    def accept(self, response):
        assert response.status_code == 201, response.text
        self.call_id = call_id_of(response)
        self.socket.accept(response.text)
        self.session = self.next("session.created")["session"]
        return self

    def say(self, samples):
        """Returns at once."""
        for start in range(0, len(samples), FRAME):
            self.socket.microphone.waiting.put(pcm(samples[start : start + FRAME]))

    def heard(self):
        """All that the speaker has played so far, as PCM."""
        return bytes(self.socket.heard)

    def wait_until_heard(self, seconds, since=0):
        """Until the speaker has played this much that is not silence, after that many bytes."""
        deadline = time.monotonic() + PATIENCE
        while loud_seconds(self.heard()[since:]) < seconds:
            assert time.monotonic() < deadline, "the reply was not heard"
            time.sleep(0.05)


def loud_seconds(audio):
    samples = np.frombuffer(audio, "<i2")
    frames = samples[: samples.size // FRAME * FRAME].reshape(-1, FRAME)
    return (frames.max(axis=1, initial=0) > 300).sum() * FRAME / RATE
