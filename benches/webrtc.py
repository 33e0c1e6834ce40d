"""WebRTC beside the WebSocket: first sound, word errors on a bad network, and idle calls. Start it with benches/run."""

import asyncio
import base64
import contextlib
import itertools
import json
import random
import sys
import time
from collections.abc import AsyncIterator, Iterable
from pathlib import Path
from statistics import median
from typing import Any

import aioice.ice
import av
import httpx
import jiwer
import numpy as np
import soundfile
import soxr
from aiortc import RTCConfiguration, RTCPeerConnection, RTCSessionDescription
from aiortc.rtp import RtpPacket
from caller import RATE, pcm, silence, speech, unpcm, words
from harness import CONFIG, PEERS, THREADS, antiphon, cpu_seconds, report, resident_mb, serving
from websockets.asyncio.client import connect

FRAME_S, FRAME = 0.02, RATE // 50
ROUNDS, QUESTIONS, LOUD = 5, ["france", "italy", "japan", "spain"], 0.02
LOSS, JITTER_S, AT_ONCE = 0.05, 0.04, 10
IDLE_CALLS, IDLE_S = 100, 20

# Left to itself it takes every interface but loopback.
aioice.ice.get_host_addresses = lambda use_ipv4, use_ipv6: ["127.0.0.1"]


class Caller:
    """Speaks in real time, and notes when it could first play a reply's sound, with no buffer of its own."""

    def __init__(self) -> None:
        self.events: asyncio.Queue[Any] = asyncio.Queue()
        self.first_sound: float | None = None

    def frames(self, audio: np.ndarray) -> list[bytes]:
        return [pcm(frame) for frame in audio[: len(audio) // FRAME * FRAME].reshape(-1, FRAME)]

    async def send(self, kind: str, **fields: object) -> None:
        raise NotImplementedError

    async def send_frame(self, frame: bytes) -> None:
        raise NotImplementedError

    async def speak(self, frames: Iterable[bytes]) -> None:
        began = time.monotonic()
        for count, frame in enumerate(frames, 1):
            await asyncio.sleep(began + count * FRAME_S - time.monotonic())
            await self.send_frame(frame)

    def hear(self, samples: np.ndarray, rate: int) -> None:
        if self.first_sound is None and len(loud := np.flatnonzero(abs(samples) > LOUD)):
            self.first_sound = time.monotonic() + loud[0] / rate

    async def wait(self, ending: str) -> Any:
        while not (event := await asyncio.wait_for(self.events.get(), 120))["type"].endswith(ending):
            if event["type"] == "error":
                sys.exit(event["error"]["message"])
        return event

    async def update(self, **session: object) -> None:
        await self.send("session.update", session=session)
        await self.wait("session.updated")


class SocketCaller(Caller):
    @contextlib.asynccontextmanager
    async def dial(self, port: int) -> AsyncIterator[None]:
        async def read() -> None:
            async for message in self.socket:
                self.events.put_nowait(event := json.loads(message))
                if event["type"] == "response.output_audio.delta":
                    self.hear(unpcm(base64.b64decode(event["delta"])), RATE)

        async with connect(f"ws://127.0.0.1:{port}/v1/realtime", max_size=None) as self.socket:
            reading = asyncio.create_task(read())
            yield
            reading.cancel()

    async def send(self, kind: str, **fields: object) -> None:
        await self.socket.send(json.dumps({"type": kind, **fields}))

    async def send_frame(self, frame: bytes) -> None:
        await self.send("input_audio_buffer.append", audio=base64.b64encode(frame).decode())


class RtcCaller(Caller):
    """aiortc connects. The RTP packets are made and read here, so that they can be lost and delayed, and are cheap."""

    def __init__(self, network: random.Random | None = None, has_fec: bool = True, listens: bool = False) -> None:
        super().__init__()
        self.network, self.has_fec, self.listens = network, has_fec, listens
        self.sent = self.received = 0
        self.late: set[asyncio.Task[None]] = set()

    def frames(self, audio: np.ndarray) -> list[bytes]:
        opus: Any = av.CodecContext.create("libopus", "w")
        opus.sample_rate, opus.layout, opus.format, opus.bit_rate = RATE, "mono", "s16", 32_000
        opus.options = {"application": "voip", "fec": str(int(self.has_fec)), "packet_loss": "5"}
        sound = av.AudioFrame.from_ndarray(np.frombuffer(pcm(audio), "<i2")[None], layout="mono")
        sound.sample_rate = RATE
        return [bytes(packet) for packet in opus.encode(sound)]

    @contextlib.asynccontextmanager
    async def dial(self, port: int) -> AsyncIterator[None]:
        opus: Any = av.CodecContext.create("opus", "r")

        async def receive(data: bytes, arrival_time_ms: int) -> None:
            for frame in opus.decode(av.Packet(RtpPacket.parse(data).payload)):
                self.hear(frame.to_ndarray()[0], frame.sample_rate)

        peer = RTCPeerConnection(RTCConfiguration(iceServers=[]))
        self.track: Any = peer.addTransceiver("audio")
        self.channel = peer.createDataChannel("oai-events")
        self.channel.on("message", lambda message: self.events.put_nowait(json.loads(message)))
        await peer.setLocalDescription(await peer.createOffer())
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", verify=False) as client:
            headers = {"Content-Type": "application/sdp"}
            answer = await client.post("/v1/realtime/calls", content=peer.localDescription.sdp, headers=headers)
        await peer.setRemoteDescription(RTCSessionDescription(answer.raise_for_status().text, "answer"))
        self.track.sender.transport._handle_rtp_data = receive
        await self.wait("session.created")
        if not self.listens:
            self.count_packets(self.track.sender.transport.transport._connection._nominated[1].protocol)
        yield
        await asyncio.gather(*self.late)
        await peer.close()

    def count_packets(self, protocol: Any) -> None:
        """In place of decrypting them, which for a hundred calls would take Python more than a core."""

        def receive(data: bytes, source: object) -> None:
            if data[0] >> 6 == 2 and data[1] & 127 == self.track._codecs[0].payloadType:
                self.received += 1
            else:
                read(data, source)

        read, protocol.datagram_received = protocol.datagram_received, receive

    async def send(self, kind: str, **fields: object) -> None:
        self.channel.send(json.dumps({"type": kind, **fields}))

    async def send_frame(self, frame: bytes) -> None:
        async def deliver(delay: float) -> None:
            await asyncio.sleep(delay)
            await sender.transport._send_rtp(packet.serialize())

        sender, self.sent = self.track.sender, self.sent + 1
        kind = self.track._codecs[0].payloadType
        packet = RtpPacket(kind, 0, self.sent, 960 * self.sent, sender._ssrc, frame)
        if self.network is None:
            await sender.transport._send_rtp(packet.serialize())
        elif self.network.random() >= LOSS:
            self.late.add(task := asyncio.create_task(deliver(self.network.uniform(0, 2 * JITTER_S))))
            task.add_done_callback(self.late.discard)


async def first_sound(port: int, caller: SocketCaller | RtcCaller, name: str) -> float:
    question = np.concatenate([silence(0.5), speech(name)])
    frames = caller.frames(np.concatenate([question, silence(20)]))
    async with caller.dial(port):
        await caller.update(type="realtime", max_output_tokens=16)
        end_of_speech = time.monotonic() + len(question) / RATE
        await caller.speak(itertools.takewhile(lambda _: caller.first_sound is None, frames))
    return 1000 * ((caller.first_sound or sys.exit("no reply came")) - end_of_speech)


async def latency() -> None:
    async def measure(is_rtc: bool) -> float:
        # A server that had heard the questions before would have their embeddings already.
        with serving(antiphon) as (port, _):
            callers = [RtcCaller(listens=True) if is_rtc else SocketCaller() for _ in QUESTIONS]
            return median([await first_sound(port, *turn) for turn in zip(callers, QUESTIONS, strict=True)])

    pairs = [(await measure(True), await measure(False)) for _ in range(ROUNDS)]
    report("end of speech to first sound over WebRTC, ms", "over the WebSocket", pairs)
    print(f"WebRTC adds {', '.join(f'{added:.0f}' for added in sorted(ours - theirs for ours, theirs in pairs))} ms")


async def word_errors(folder: Path) -> None:
    async def transcribe(caller: SocketCaller | RtcCaller, file: Path) -> str:
        async with room, caller.dial(port):
            frames = caller.frames(np.concatenate([soxr.resample(*soundfile.read(file), RATE), silence(0.4)]))
            await caller.update(type="transcription", audio={"input": {"turn_detection": None}})
            await caller.speak(frames)
            await caller.send("input_audio_buffer.commit")
            return " ".join(words((await caller.wait("transcription.completed"))["transcript"]))

    truths = {}
    for index in sorted(folder.rglob("*.trans.txt")):
        for name, text in (line.split(" ", 1) for line in index.read_text(encoding="utf-8-sig").splitlines() if line):
            truths[index.with_name(f"{name}.flac")] = " ".join(words(text))
    if not truths:
        sys.exit(f"there is no *.trans.txt under {folder}")
    room, seeds = asyncio.Semaphore(AT_ONCE), range(len(truths))
    rows: dict[str, list[SocketCaller | RtcCaller]] = {
        "the WebSocket": [SocketCaller() for _ in seeds],
        "WebRTC with loss and jitter": [RtcCaller(random.Random(seed)) for seed in seeds],
        "the same without in-band FEC": [RtcCaller(random.Random(seed), has_fec=False) for seed in seeds],
    }
    with serving(antiphon) as (port, _):
        for name, callers in rows.items():
            heard = await asyncio.gather(*map(transcribe, callers, truths))
            print(f"{name}: word error rate {jiwer.wer(list(truths.values()), heard):.1%}", flush=True)


async def idle() -> None:
    callers = [RtcCaller() for _ in range(IDLE_CALLS)]
    quiet_room = callers[0].frames(np.random.default_rng(0).normal(0, 0.002, 10 * RATE))
    with serving(antiphon) as (port, pid):
        async with contextlib.AsyncExitStack() as calls:
            before = resident_mb(pid)[0]
            for caller in callers:
                await calls.enter_async_context(caller.dial(port))
            speaking = [asyncio.create_task(caller.speak(itertools.cycle(quiet_room))) for caller in callers]
            await asyncio.sleep(3)
            used, counts = cpu_seconds(pid), np.array([(caller.sent, caller.received) for caller in callers])
            await asyncio.sleep(IDLE_S)
            cores, grown = (cpu_seconds(pid) - used) / IDLE_S, resident_mb(pid)[0] - before
            sent, received = (np.array([(caller.sent, caller.received) for caller in callers]) - counts).min(axis=0)
            for task in speaking:
                task.cancel()
    print(f"{IDLE_CALLS} idle calls: {cores:.2f} cores, and {grown / IDLE_CALLS:.2f} MB each")
    print(f"the fewest packets a second in any call: {sent / IDLE_S:.1f} sent and {received / IDLE_S:.1f} received")


def main() -> None:
    PEERS.mkdir(parents=True, exist_ok=True)
    CONFIG.write_text(f"compute.threads = {THREADS}\n")
    match sys.argv[1:]:
        case ["latency"]:
            asyncio.run(latency())
        case ["words", folder]:
            asyncio.run(word_errors(Path(folder)))
        case ["idle"]:
            asyncio.run(idle())
        case _:
            sys.exit("name a row: latency, words FOLDER or idle")


if __name__ == "__main__":
    main()
