"""Word error rates, beside the peers'."""

import base64
import json
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import jiwer
import numpy as np
import soundfile
from harness import ANTIPHON, ROOT, antiphon, serving
from huggingface_hub import hf_hub_download
from peers import Recogniser, Speaker
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer
from websockets.sync.client import connect

DIGITS = "zero one two three four five six seven eight nine".split()


def print_error_rates(truths: list[str], heard: dict[str, list[str]]) -> None:
    spellings = json.loads(Path(hf_hub_download("openai/whisper-base", "normalizer.json")).read_text(encoding="utf-8"))
    normalise = EnglishTextNormalizer(spellings)
    expected = [normalise(truth) for truth in truths]
    for name, texts in heard.items():
        rate = jiwer.wer(expected, [normalise(text) for text in texts])
        print(f"{name}: word error rate {rate:.1%} of {sum(len(text.split()) for text in expected)} words")


def transcribe(port: int, file: Path, is_g711: bool) -> str:
    encoding, rate = ("mulaw", 8000) if is_g711 else ("s16le", 24_000)
    audio = subprocess.check_output(["ffmpeg", "-v", "error", "-i", file, "-f", encoding, "-ar", str(rate), "-"])
    settings = {"turn_detection": None, "format": {"type": "audio/pcmu" if is_g711 else "audio/pcm"}}
    with connect(f"ws://127.0.0.1:{port}/v1/realtime") as caller:
        session = {"type": "transcription", "audio": {"input": settings}}
        caller.send(json.dumps({"type": "session.update", "session": session}))
        caller.send(json.dumps({"type": "input_audio_buffer.append", "audio": base64.b64encode(audio).decode()}))
        caller.send(json.dumps({"type": "input_audio_buffer.commit"}))
        result = next(event for event in map(json.loads, caller) if "transcript" in event or "error" in event)
    if "error" in result:
        sys.exit(f"{file}: {result['error']['message']}")
    return result["transcript"]


def hearing(folder: str) -> None:
    truths = {}
    for index in sorted(Path(folder).rglob("*.trans.txt")):
        for name, text in (line.split(" ", 1) for line in index.read_text(encoding="utf-8-sig").splitlines() if line):
            truths[index.with_name(f"{name}.flac")] = text
    if not truths:
        sys.exit(f"there is no *.trans.txt under {folder}")
    recogniser = Recogniser()
    with serving(antiphon) as (port, _):
        ours, narrow = ([transcribe(port, file, is_g711) for file in truths] for is_g711 in (False, True))
    theirs = [recogniser.transcribe(*soundfile.read(file)) for file in truths]
    print_error_rates(list(truths.values()), {"Antiphon": ours, "over G.711": narrow, "faster-whisper": theirs})


def digits() -> None:
    """Ten telephone numbers in each of three voices. A digit that is wrong, missing or extra counts against it."""
    draw, numbers = random.Random(0), []
    # The seconds of silence before and after the speech.
    framings = {"framed as the detector frames a turn": (0.3, 0.1), "cut at the first sound": (0.0, 0.0)}
    heard: dict[str, list[str]] = {name: [] for name in framings}
    with tempfile.TemporaryDirectory() as folder, serving(antiphon) as (port, _):
        for voice in 10 * ["en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high"]:
            number, file = draw.choices(DIGITS, k=10), Path(folder) / "number.wav"
            text = ", ".join(" ".join(group) for group in (number[:3], number[3:6], number[6:])) + "."
            subprocess.run([ANTIPHON, "say", text, "--voice", voice, "-o", file], check=True)
            numbers.append(" ".join(number))
            samples, rate = soundfile.read(file)
            for name, (before, after) in framings.items():
                soundfile.write(file, np.pad(samples, (int(before * rate), int(after * rate))), rate)
                transcript = re.sub(r"\d", lambda digit: f" {DIGITS[int(digit[0])]} ", transcribe(port, file, True))
                heard[name].append(" ".join(re.findall(r"[^\W\d]+", transcript.lower())))
    for name, texts in heard.items():
        whole = sum(map(str.__eq__, numbers, texts))
        print(f"{name}: {1 - jiwer.wer(numbers, texts):.1%} of digits right, and {whole} of {len(numbers)} numbers")


def speech() -> None:
    """Each sentence is said twice, because both sides draw noise."""
    sentences = 2 * (ROOT / "benches/sentences.txt").read_text(encoding="utf-8").splitlines()
    recogniser, speaker, ours = Recogniser(), Speaker(), []
    with tempfile.TemporaryDirectory() as folder:
        for sentence in sentences:
            subprocess.run([ANTIPHON, "say", sentence, "-o", f"{folder}/said.wav"], check=True)
            ours.append(recogniser.transcribe(*soundfile.read(f"{folder}/said.wav")))
    theirs = [recogniser.transcribe(speaker.say(sentence, 16_000), 16_000) for sentence in sentences]
    print_error_rates(sentences, {"Antiphon": ours, "Piper with espeak-ng": theirs})
