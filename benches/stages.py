"""Each model by itself, beside the fastest peer for it."""

import json
import subprocess
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import soundfile
import soxr
from harness import ANTIPHON, CONFIG, LLAMA, PEERS, ROOT, THREADS, antiphon, output, report, serving
from parakeet_peer import Parakeet
from peers import Recogniser, Speaker

ROUNDS = 5
QUESTION = "Could you tell me which train goes to the airport, please?"
LONG_SENTENCE = (
    "The old lighthouse keeper climbed the narrow stairs every evening before sunset to polish the great lens and"
    " light the lamp that had guided fishing boats safely home for more than a hundred years."
)


def bench(*arguments: object) -> Any:
    return output(ANTIPHON, "bench", *arguments, "--config", CONFIG, "--rounds", 3, "--json")


def timed(work: Callable[[], Any]) -> list[tuple[float, Any]]:
    """Three runs after one to warm up, each as its seconds and its result."""

    def once() -> tuple[float, Any]:
        began = time.perf_counter()
        result = work()
        return time.perf_counter() - began, result

    return [once() for _ in range(4)][1:]


def thinker() -> None:
    model, prefill, decode, batched = ["-m", PEERS / "thinker.gguf", "-t", THREADS], [], [], []
    for _ in range(ROUNDS):
        ours = bench("thinker", "--prompt", 128, "--reply", 64)
        runs = output(LLAMA / "llama-bench", *model, *"-p 128 -n 64 -r 3 -o json".split())
        prefill.append((ours["prefill_tokens_per_s"], median(runs[0]["samples_ts"])))
        decode.append((ours["decode_tokens_per_s"], median(runs[1]["samples_ts"])))

        ours = bench("thinker", "--prompt", 1, "--reply", 32, "--batch", 8)
        command = [
            LLAMA / "llama-batched-bench",
            *model,
            *"-c 2048 -npp 1 -ntg 32 -npl 8,8,8 --output-format jsonl".split(),
        ]
        lines = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout.splitlines()
        theirs = median(json.loads(line)["speed_tg"] for line in lines if line.startswith("{"))
        batched.append((ours["decode_tokens_per_s"], theirs))
    report("prefill, tokens/s", "llama.cpp", prefill)
    report("decode, tokens/s", "llama.cpp", decode)
    report("decode of eight sequences, tokens/s", "llama.cpp", batched)


def hearing() -> None:
    file, recogniser = PEERS / "question.wav", Recogniser()
    subprocess.run([ANTIPHON, "say", QUESTION, "-o", file], check=True)
    samples, rate = soundfile.read(file)
    samples = samples[: 3 * rate]
    soundfile.write(file, samples, rate)

    parakeet, resampled = Parakeet(), soxr.resample(samples.astype("float32"), rate, 16_000)
    print(f"Parakeet on onnxruntime hears: {parakeet.transcribe(resampled)}")

    def time_of(work: Callable[[], str]) -> float:
        return 1000 * median(seconds for seconds, _ in timed(work))

    with_whisper = [ANTIPHON, "bench", "hearing", file, "--config", ROOT / "configs/whisper.toml", "--json"]
    peers: dict[str, Callable[[], float]] = {
        "faster-whisper": lambda: time_of(lambda: recogniser.transcribe(samples, rate)),
        "Parakeet on onnxruntime": lambda: time_of(lambda: parakeet.transcribe(resampled)),
        "Antiphon with Whisper": lambda: output(*with_whisper)["transcript_ms"],
    }
    rounds = [(bench("hearing", file)["transcript_ms"], [peer() for peer in peers.values()]) for _ in range(ROUNDS)]
    for index, name in enumerate(peers):
        report(
            f"transcribing {samples.size / rate:.1f} s, ms", name, [(ours, theirs[index]) for ours, theirs in rounds]
        )


def speech() -> None:
    """Piper gives a sentence whole, so its first chunk is its last."""
    voice, pace, first = Speaker(is_alone=True).voice, [], []
    for _ in range(ROUNDS):
        ours, theirs = bench("speech", LONG_SENTENCE), timed(lambda: list(voice.synthesize(LONG_SENTENCE)))
        paces = (chunk.audio_float_array.size / chunk.sample_rate / seconds for seconds, [chunk] in theirs)
        pace.append((ours["speech_s_per_s"], median(paces)))
        first.append((ours["first_chunk_ms"], 1000 * median(seconds for seconds, _ in theirs)))
    report("seconds of speech made in a second", "Piper", pace)
    report("a long sentence's first chunk, ms", "Piper", first)


def start() -> None:
    def until_ready() -> float:
        began = time.perf_counter()
        with serving(antiphon):
            return time.perf_counter() - began

    print(f"a warm start: {median(seconds for _, seconds in timed(until_ready)):.2f} s")
