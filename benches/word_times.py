"""Word times against where the words were placed, and memory over an hour's recording."""

import difflib
import io
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
import soundfile
import soxr
from harness import PEERS, ROOT, SERVER, THREADS, resident_mb, serving
from huggingface_hub import hf_hub_download
from piper import PiperVoice

RATE = 16_000
VOICES = [f"en/en_US/{name}/medium/en_US-{name}-medium.onnx" for name in ("ljspeech", "john")]


class Word(NamedTuple):
    text: str
    start: float
    end: float


Speech = tuple[np.ndarray, list[Word]]


def plain(word: str) -> str:
    return re.sub(r"[^a-z0-9]", "", word.lower())


def fluent(voice: PiperVoice, sentence: str) -> list[Speech]:
    """The voice's own durations say where each word is. Nothing, if its phonemes do not fall into the same words."""
    [chunk] = voice.synthesize(sentence, include_alignments=True)
    spans: list[list[float]] = [[]]
    now = 0.0
    for phoneme in chunk.phoneme_alignments:
        start, now = now, now + phoneme.num_samples / chunk.sample_rate
        if phoneme.phoneme == " ":
            spans.append([])
        elif phoneme.phoneme not in "^$.,?!;:":
            spans[-1] += [start, now]
    if len(spans) != len(sentence.split()):
        return []
    words = [Word(text, span[0], span[-1]) for text, span in zip(sentence.split(), spans, strict=True)]
    return [(soxr.resample(chunk.audio_float_array, chunk.sample_rate, RATE), words)]


def apart(voice: PiperVoice, sentence: str) -> list[Speech]:
    """Each word is said by itself, and cut to its sound."""
    said = []
    for word in sentence.split():
        [chunk] = voice.synthesize(word)
        samples = soxr.resample(chunk.audio_float_array, chunk.sample_rate, RATE)
        loud = np.flatnonzero(np.abs(samples) > 0.03)
        said.append((samples[loud[0] : loud[-1]], [Word(word, 0, (loud[-1] - loud[0]) / RATE)]))
    return said


def placed(parts: list[Speech], longest_gap: float) -> Speech:
    sounds: list[np.ndarray] = []
    chance, words, now = np.random.default_rng(0), [], 0.0
    for samples, own in parts:
        gap = np.zeros(int(chance.uniform(0.05, longest_gap) * RATE), np.float32)
        now += gap.size / RATE
        words += [Word(text, now + start, now + end) for text, start, end in own]
        now += samples.size / RATE
        sounds += [gap, 0.5 * samples]
    return np.concatenate(sounds), words


def recordings() -> dict[str, Speech]:
    lines = (ROOT / "benches/sentences.txt").read_text(encoding="utf-8").splitlines()
    sentences = [line for line in lines if re.fullmatch(r"[A-Za-z ,']+[.?]", line)]
    files = ([hf_hub_download("rhasspy/piper-voices", file) for file in (name, f"{name}.json")] for name in VOICES)
    voices = [PiperVoice.load(model, card, include_alignments=True) for model, card in files]
    samples, words = placed([part for n, line in enumerate(sentences) for part in fluent(voices[n % 2], line)], 2)
    noise = np.random.default_rng(0).normal(0, np.sqrt(np.mean(samples**2)) / 10**0.75, samples.size)
    return {
        "fluent sentences": (samples, words),
        "the same, 15 dB over noise": (samples + noise.astype(np.float32), words),
        "words apart": placed([part for n in range(6) for part in apart(voices[n % 2], sentences[n])], 0.5),
    }


def report(name: str, truth: list[Word], heard: list[Word]) -> None:
    """Only the words that were heard rightly can be compared."""
    said, written = ([plain(word.text) for word in words] for words in (truth, heard))
    blocks = difflib.SequenceMatcher(None, said, written, autojunk=False).get_matching_blocks()
    pairs = [(truth[a + n], heard[b + n]) for a, b, size in blocks for n in range(size)]
    errors = 1000 * np.abs([[one.start - other.start, one.end - other.end] for one, other in pairs])
    (start, end), worst = np.median(errors, axis=0), np.percentile(errors, 90)
    print(f"{name}, {len(pairs)} of {len(truth)} words: median error {start:.0f} ms at starts and", end=" ")
    print(f"{end:.0f} ms at ends; p90 {worst:.0f} ms")


def transcribe(port: int, file: io.IOBase) -> list[Word]:
    form = {"response_format": "verbose_json", "timestamp_granularities[]": "word"}
    url = f"http://127.0.0.1:{port}/v1/audio/transcriptions"
    response = httpx.post(url, data=form, files={"file": file}, timeout=3600, trust_env=False).raise_for_status()
    return [Word(word["word"], word["start"], word["end"]) for word in response.json()["words"]]


def memory(port: int, pid: int, speech: np.ndarray, minutes: int) -> None:
    """Every ten minutes begin with the speech. The rest is silence, which costs the models nothing."""
    with tempfile.TemporaryFile() as file:
        with soundfile.SoundFile(file, "w", 44_100, 2, "PCM_16", format="WAV") as wav:
            for minute in range(minutes):
                samples = np.zeros(60 * RATE, np.float32) if minute % 10 else np.resize(speech, 60 * RATE)
                wav.write(np.repeat(soxr.resample(samples, RATE, 44_100)[:, None], 2, axis=1))
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        Path(f"/proc/{pid}/clear_refs").write_text("5")
        before, began = resident_mb(pid)[0], time.monotonic()
        words = transcribe(port, file)
    print(f"{minutes} minutes, {size / 1e6:.0f} MB: {len(words)} words in {time.monotonic() - began:.0f} s;", end=" ")
    print(f"memory was {before:.0f} MB, and {resident_mb(pid)[1]:.0f} MB at its peak")


def main(model: str | None = None) -> None:
    config, all_speech = PEERS / "word-times.toml", recordings()
    config.write_text(f"compute.threads = {THREADS}\n" + (f'hearing.model = "{model}"\n' if model else ""))
    with serving(lambda port: [SERVER, "serve", "--config", config, "--port", port]) as (port, pid):
        for name, (samples, truth) in all_speech.items():
            soundfile.write(file := io.BytesIO(), samples, RATE, format="WAV")
            report(name, truth, transcribe(port, file))
        for minutes in (6, 60):
            memory(port, pid, all_speech["fluent sentences"][0], minutes)


if __name__ == "__main__":
    main(*sys.argv[1:])
