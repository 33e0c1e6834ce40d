"""Kokoro beside onnxruntime on the same file, and the callers that a server holds with it."""

import json
import re
import sys
from pathlib import Path
from statistics import median

import calls
import numpy as np
from harness import CONFIG, ROOT, THREADS, antiphon, report, serving
from huggingface_hub import hf_hub_download
from peers import onnx_model
from stages import LONG_SENTENCE, bench, timed

MODEL = "onnx-community/Kokoro-82M-v1.0-ONNX"
VOICE = ROOT / "target/kokoro-voices/af_heart.bin"
# The long sentence, in Kokoro's alphabet. The peer is spared making it.
LETTERS = (
    "ði ˈOld lˈIthˌWs kˈipəɹ klˈImd ðə nˈɛɹO stˈɛɹz ˈɛvɹi ˈivnɪŋ bᵻfˈɔɹ sˈʌnsˌɛt tə pˈɑlɪʃ ðə ɡɹˈAt lˈɛnz"  # noqa: RUF001
    " ænd lˈIt ðə lˈæmp ðæt hæd ɡˈIdᵻd fˈɪʃɪŋ bˈOts sˈAfli hˈOm fɔɹ mˈɔɹ ðæn ɐ hˈʌndɹəd jˈɪɹz."  # noqa: RUF001
)


def speech(rounds: int) -> None:
    """onnxruntime gives a sentence whole, and its seconds include the silence at either end, which ours do not."""
    vocabulary = json.loads(Path(hf_hub_download(MODEL, "tokenizer.json")).read_text("utf-8"))["model"]["vocab"]
    inputs = {
        "input_ids": np.array([[0, *map(vocabulary.get, LETTERS), 0]]),
        "style": np.fromfile(VOICE, np.float32).reshape(-1, 1, 256)[len(LETTERS) - 1],
        "speed": np.ones(1, np.float32),
    }
    session, pace, first = onnx_model(hf_hub_download(MODEL, "onnx/model.onnx"), THREADS, spins=True), [], []
    for _ in range(rounds):
        ours, theirs = bench("speech", LONG_SENTENCE), timed(lambda: session.run(None, inputs)[0])
        pace.append((ours["speech_s_per_s"], median(sound.size / 24_000 / seconds for seconds, sound in theirs)))
        first.append((ours["first_chunk_ms"], 1000 * median(seconds for seconds, _ in theirs)))
    report("seconds of speech made in a second", "onnxruntime", pace)
    report("a long sentence's first chunk, ms", "onnxruntime", first)


if __name__ == "__main__":
    shipped = (ROOT / "configs/kokoro.toml").read_text("utf-8")
    CONFIG.write_text(f"compute.threads = {THREADS}\n" + re.sub("(?m)^voices.*", f"voices = ['{VOICE}']", shipped))
    match sys.argv[1:]:
        case []:
            speech(rounds=3)
        case ["load", *flags]:
            with serving(antiphon) as (port, _):
                calls.run_load(port, "kokoro", *(flags or ["--callers", "1", "--search"]))
        case _:
            sys.exit("that is no comparison; the top of benches/run lists them")
