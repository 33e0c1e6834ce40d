"""Standing requests: plays sequences with a known event time at a native duplex session, in real time."""

import base64
import json
import random
import subprocess
import tempfile
import time
from collections import Counter
from statistics import median

import numpy as np
import soundfile
import soxr
from harness import ANTIPHON, antiphon, serving
from PIL import Image
from sequences import SETS, Sequence
from sight import jpeg, send
from websockets.sync.client import connect

RATE = 16_000
PACKET_S = 0.1
PACKETS_PER_FRAME = 5
IN_TIME_S = 6
PATIENCE_S = 9


def spoken(text: str) -> np.ndarray:
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        subprocess.run([ANTIPHON, "say", text, "--voice", "en_US-john-medium", "-o", file.name], check=True)
        return soxr.resample(*soundfile.read(file.name), RATE)


def filmed(picture: Image.Image, noise: np.random.Generator, is_shaky: bool) -> str:
    """With a camera's grain, so that no two frames are the same file. A shaky camera keeps the encoder busy."""
    if is_shaky:
        left, top = noise.integers(0, 24, 2).tolist()
        picture = picture.crop((left, top, left + picture.width - 24, top + picture.height - 24))
    grain = noise.normal(0, 3, (picture.height, picture.width, 1))
    return jpeg(Image.fromarray(np.clip(np.array(picture) + grain, 0, 255).astype(np.uint8)))


def play(port: int, sequence: Sequence, seed: int) -> tuple[float, list[tuple[float, str]]]:
    """Gives the time of the event, and each remark with the time of its first audio. Every other request is spoken."""
    request = spoken(sequence.request) if seed % 2 else np.zeros(0)
    lengths = random.Random(seed)
    changes = len(request) / RATE + 1 + np.cumsum([lengths.uniform(2.5, 4) for _ in sequence.pictures[1:]])
    event, noise = float(changes[-1]), np.random.default_rng(seed)
    times = np.arange(0, event + PATIENCE_S, PACKET_S)
    scenes = np.searchsorted(changes, times[::PACKETS_PER_FRAME], "right")
    frames = [filmed(sequence.pictures[scene], noise, is_shaky=seed % 4 >= 2) for scene in scenes]
    return event, remarks_on(port, frames, request, [] if len(request) else [sequence.request], event)


def remarks_on(
    port: int, frames: list[str], speech: np.ndarray, typed: list[str], event: float = np.inf
) -> list[tuple[float, str]]:
    """Plays frames and requests, to the end or until soon after the `event` has been remarked on."""
    times = PACKET_S * np.arange(len(frames) * PACKETS_PER_FRAME)
    audio = np.pad(32767 * speech.clip(-1, 1), (0, int(len(times) * PACKET_S * RATE))).astype("<i2")
    remarks: list[tuple[float, str]] = []
    is_remark, first_audio = False, None
    with connect(f"ws://127.0.0.1:{port}/v1/duplex", max_size=None) as caller:
        send(caller, "session.update", session={"extra_body": {"auto_response": True}})
        start = time.perf_counter()
        for index, now in enumerate(times):
            packet = audio[round(now * RATE) :][: round(PACKET_S * RATE)].tobytes()
            shown = [] if index % PACKETS_PER_FRAME else [frames[index // PACKETS_PER_FRAME]]
            send(caller, "input_audio_buffer.append", audio=base64.b64encode(packet).decode(), video_frames=shown)
            for request in typed if index == 0 else []:
                send(caller, "conversation.item.create", item={"content": request})
            while (left := start + now + PACKET_S - time.perf_counter()) > 0:
                try:
                    message = json.loads(caller.recv(left))
                except TimeoutError:
                    break
                if message["type"] == "error":
                    raise SystemExit(message)
                elif message["type"] == "response.created":
                    is_remark, first_audio = message["response"]["metadata"].get("antiphon") == "remark", None
                elif message["type"] == "response.output_audio.delta":
                    first_audio = first_audio or time.perf_counter() - start
                elif message["type"] == "response.output_audio_transcript.done" and is_remark and first_audio:
                    remarks.append((first_audio, message["transcript"]))
            # Two more seconds would show a second remark.
            if remarks and now > max(event, remarks[0][0]) + 2:
                break
        send(caller, "session.close")
    return remarks


def run(name: str) -> None:
    verdicts: Counter[str] = Counter()
    delays = []
    with serving(antiphon) as (port, _):
        for seed, sequence in enumerate(SETS[name]()):
            event, remarks = play(port, sequence, seed)
            if not remarks:
                verdict = "missed"
            elif remarks[0][0] < event or len(remarks) > 1 or sequence.word not in remarks[0][1].lower():
                verdict = "early or false"
            else:
                delays.append(remarks[0][0] - event)
                verdict = "in time" if delays[-1] <= IN_TIME_S else "late"
            verdicts[verdict] += 1
            said = [f"{when - event:+.1f} s: {text}" for when, text in remarks]
            print(f"{verdict:15}{'spoken' if seed % 2 else 'typed':7}{sequence.request}", *said, sep="  ", flush=True)
    print(f"of {verdicts.total()} sequences:", dict(verdicts))
    if delays:
        print(f"from the event to the remark's first audio: median {median(delays):.1f} s, at most {max(delays):.1f} s")
