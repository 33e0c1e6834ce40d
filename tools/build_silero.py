"""Writes Silero VAD's weights for the binary, and for the tests what its own ONNX file gives for a question.

Needs: pip install numpy onnxruntime safetensors soundfile zstandard, and pip install --no-deps silero-vad==6.3
"""

import json
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import onnxruntime
import soundfile
import zstandard
from safetensors.numpy import load_file, save

ROOT = Path(__file__).resolve().parents[1]
CONTEXT, STEP = 64, 512


def main() -> None:
    data = Path(str(distribution("silero-vad").locate_file("silero_vad/data")))
    # An FFT stands in for its Fourier basis.
    published = load_file(data / "silero_vad_16k.safetensors")
    weights = {name: values.astype(np.float16) for name, values in published.items() if not name.startswith("stft")}
    (ROOT / "src/models/vad/weights.safetensors.zst").write_bytes(zstandard.compress(save(weights), 19))

    session = onnxruntime.InferenceSession(str(data / "silero_vad.onnx"))
    samples = np.pad(
        soundfile.read(ROOT / "tests/fixtures/speech/france.flac", dtype="float32")[0], (CONTEXT + 4000, 8000)
    )
    state, scores = np.zeros((2, 1, 128), np.float32), []
    for step in np.lib.stride_tricks.sliding_window_view(samples, CONTEXT + STEP)[::STEP]:
        score, state = session.run(None, {"input": step[None], "state": state, "sr": np.array(16_000)})
        scores.append(round(float(score[0, 0]), 4))
    (ROOT / "tests/fixtures/silero.json").write_text(json.dumps(scores) + "\n")


if __name__ == "__main__":
    main()
