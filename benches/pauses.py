"""How often semantic_vad ends a turn in a pause inside a real sentence.

faster-whisper gives the words' times and the punctuation, so the sentence ends that are left out are model-labelled.
"""

import base64
import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import soundfile
import soxr
from harness import antiphon, serving
from peers import Recogniser
from sight import send
from websockets.sync.client import connect

RATE, FRAME = 16_000, 160
PAUSE = int(0.7 * RATE)
# A gap between two words is this many frames, all 25 dB below the loudest, within this many of their boundary.
GAP, DEPTH, REACH = 8, 10**-2.5, 20
LEAST_WORDS = 3


def openings(samples: np.ndarray, recogniser: Recogniser) -> Iterator[np.ndarray]:
    """Each sentence up to each of its speaker's own gaps, which is drawn out to the pause with the room's noise."""
    segments, _ = recogniser.model.transcribe(samples, language="en", word_timestamps=True)
    words = [word for segment in segments for word in segment.words]
    power = np.square(samples[: samples.size // FRAME * FRAME]).reshape(-1, FRAME).mean(axis=1)
    is_quiet, start, count, used = power < DEPTH * power.max(), 0, 0, 0
    for word, following in pairwise(words):
        count += 1
        if word.word.rstrip("\"'”’").endswith((".", "?", "!")):
            start, count = int(RATE * (word.end + following.start) / 2), 0
            continue
        boundary = int(word.end * RATE) // FRAME
        near = range(max(boundary - REACH // 2, used), min(boundary + REACH, power.size - GAP))
        gap = next((at for at in near if is_quiet[at : at + GAP].all() and not is_quiet[at - 1]), None)
        if gap is not None and count >= LEAST_WORDS:
            noise = np.random.default_rng(gap).normal(0, np.sqrt(np.percentile(power, 5)), PAUSE - GAP * FRAME)
            yield np.append(samples[start : (gap + GAP) * FRAME], noise).astype(np.float32)
            used = gap + GAP


def ends_in_pause(port: int, opening: np.ndarray) -> bool:
    audio = base64.b64encode((soxr.resample(opening, RATE, 24_000).clip(-1, 1) * 32767).astype("<i2")).decode()
    detection = {"type": "semantic_vad", "create_response": False}
    ends = []
    with connect(f"ws://127.0.0.1:{port}/v1/realtime") as caller:
        send(caller, "session.update", session={"type": "realtime", "audio": {"input": {"turn_detection": detection}}})
        send(caller, "input_audio_buffer.append", audio=audio)
        # It is answered only after all the audio before it has been heard.
        send(caller, "conversation.item.retrieve", item_id="none")
        while (event := json.loads(caller.recv(60)))["type"] != "error":
            ends += [event["audio_end_ms"]] if event["type"].endswith("speech_stopped") else []
    return any(end * RATE / 1000 > opening.size - PAUSE for end in ends)


def run(folder: str) -> None:
    recogniser = Recogniser()
    speakers: dict[str, list[np.ndarray]] = defaultdict(list)
    for file in sorted(Path(folder).rglob("*.flac")):
        samples = soxr.resample(*soundfile.read(file, dtype="float32"), RATE)
        speakers[file.name.split("-")[0]] += openings(samples, recogniser)
    if not any(speakers.values()):
        sys.exit(f"there is no .flac file with a gap in a sentence under {folder}")
    with serving(antiphon) as (port, _):
        ended = {f"speaker {name}": [ends_in_pause(port, own) for own in some] for name, some in speakers.items()}
    for name, some in (ended | {"in all": sum(ended.values(), [])}).items():
        print(f"{name}: {sum(some)} of {len(some)} pauses ended the turn")
