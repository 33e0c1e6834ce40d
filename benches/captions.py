"""Live captions: how long after it is spoken a word arrives, their word errors, and the cores that they take.

Each recording is played in real time to a transcription session. A word's time is taken from the server's transcript
of the whole recording, whose word errors are given for comparison.
"""

import argparse
import base64
import json
import re
import sys
import time
from pathlib import Path
from statistics import median, quantiles

import httpx
import jiwer
import numpy as np
import soundfile
import soxr
from accuracy import print_error_rates
from harness import antiphon, cpu_seconds, serving
from websockets.sync.client import connect

RATE = 24_000
PACKET_S = 0.04
# Enough for the detector to end the last turn.
LAST_PAUSE_S = 0.7

# Each with the seconds since its recording began.
Words = list[tuple[str, float]]


def recordings(folder: Path) -> dict[Path, str]:
    truths = {}
    for index in sorted(folder.rglob("*.trans.txt")):
        for name, text in (line.split(" ", 1) for line in index.read_text(encoding="utf-8-sig").splitlines() if line):
            truths[index.with_name(f"{name}.flac")] = text
    return truths or sys.exit(f"there is no *.trans.txt under {folder}")


def split(text: str, seconds: float) -> Words:
    return [(word, seconds) for word in re.findall(r"[\w']+", text.lower())]


def hear_whole(port: int, file: Path) -> tuple[str, Words]:
    form = {"response_format": "verbose_json", "timestamp_granularities[]": "word"}
    url = f"http://127.0.0.1:{port}/v1/audio/transcriptions"
    heard = httpx.post(url, data=form, files={"file": file.read_bytes()}, timeout=None).raise_for_status().json()
    return heard["text"], [part for word in heard["words"] for part in split(word["word"], word["end"])]


def caption(port: int, file: Path, settings: dict[str, object]) -> tuple[str, Words]:
    samples = np.append(soxr.resample(*soundfile.read(file), RATE).clip(-1, 1), np.zeros(int(LAST_PAUSE_S * RATE)))
    packets = np.array_split((samples * 32767).astype("<i2"), round(len(samples) / RATE / PACKET_S))
    transcripts: list[str] = []
    arrivals: Words = []
    with connect(f"ws://127.0.0.1:{port}/v1/realtime?intent=transcription&extensions=1") as caller:

        def send(kind: str, **fields: object) -> None:
            caller.send(json.dumps({"type": kind, **fields}))

        def receive(until: float | None) -> None:
            """Until that time or, with none, until all the audio has been transcribed."""
            while until is None or time.monotonic() < until:
                try:
                    event = json.loads(caller.recv(until and until - time.monotonic()))
                except TimeoutError:
                    return
                if "error" in event:
                    sys.exit(f"{file}: {event['error']['message']}")
                elif event["type"].endswith("transcription.delta"):
                    arrivals.extend(split(event["delta"], time.monotonic() - start))
                elif event["type"].endswith("transcription.completed"):
                    transcripts.append(event["transcript"])
                elif event["type"] == "antiphon.input.settled":
                    return

        send("session.update", session={"type": "transcription", "audio": {"input": settings}})
        start, sent = time.monotonic(), 0
        for packet in packets:
            sent += len(packet)
            receive(start + sent / RATE)
            send("input_audio_buffer.append", audio=base64.b64encode(packet.tobytes()).decode())
        send("input_audio_buffer.commit")
        receive(None)
    return " ".join(transcripts), arrivals


def delays(spoken: Words, arrived: Words) -> list[float]:
    """Of the words that both have."""
    if not (spoken and arrived):
        return []
    [chunks] = jiwer.process_words(*(" ".join(word for word, _ in words) for words in (spoken, arrived))).alignments
    return [
        arrived[chunk.hyp_start_idx + offset][1] - spoken[chunk.ref_start_idx + offset][1]
        for chunk in chunks
        if chunk.type == "equal"
        for offset in range(chunk.ref_end_idx - chunk.ref_start_idx)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="recordings laid out as LibriSpeech's are")
    parser.add_argument("--delay", help="the session's transcription.delay")
    parser.add_argument("--manual", action="store_true", help="commit each recording, with no detector")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take only every Nth recording")
    options = parser.parse_args()
    truths = dict(list(recordings(options.folder).items())[:: options.every])
    settings: dict[str, object] = {"transcription": {"delay": options.delay}}
    if options.manual:
        settings["turn_detection"] = None
    with serving(antiphon) as (port, pid):
        whole = [hear_whole(port, file) for file in truths]
        start, spent = time.monotonic(), cpu_seconds(pid)
        live = [caption(port, file, settings) for file in truths]
        cores = (cpu_seconds(pid) - spent) / (time.monotonic() - start)
    waits = [wait for (_, spoken), (_, arrived) in zip(whole, live, strict=True) for wait in delays(spoken, arrived)]
    slow = quantiles(waits, n=10)[-1]
    print(f"from a word's end to its caption: median {median(waits):.2f} s, 90th percentile {slow:.2f} s")
    print(f"cores: {cores:.2f}")
    texts = {name: [text for text, _ in heard] for name, heard in [("captions", live), ("heard whole", whole)]}
    print_error_rates(list(truths.values()), texts)


if __name__ == "__main__":
    main()
