"""Replies in the caller's language."""

import io
import json
import subprocess
from pathlib import Path

import numpy as np
import soundfile
import soxr
from caller import RATE, audio_of, silence, text_of, turn, words
from huggingface_hub import hf_hub_download

PARAKEET = "nvidia/parakeet-tdt-0.6b-v3"
LJSPEECH = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def voices(folder, **languages):
    """The table for copies of one voice, each of which reads a language's phonemes."""
    weights, card = (Path(hf_hub_download("rhasspy/piper-voices", LJSPEECH + ending)) for ending in ("", ".json"))
    for name, language in languages.items():
        (folder / f"{name}.onnx").symlink_to(weights)
        own = json.loads(card.read_text(encoding="utf-8")) | {"espeak": {"voice": language}}
        (folder / f"{name}.onnx.json").write_text(json.dumps(own))
    return f"[talker]\nmodel = '{folder}'\nvoices = {[f'{name}.onnx' for name in languages]}\n"


def spoken(language, text):
    said = subprocess.check_output(["espeak-ng", "-v", language, "-s", "140", "--stdout", text])
    return np.concatenate([silence(0.3), 0.6 * soxr.resample(*soundfile.read(io.BytesIO(said)), RATE), silence(1)])


def test_the_voice_follows_the_caller_unless_the_client_has_named_one(start_server, call, tmp_path):
    server = start_server(f"[hearing]\nmodel = '{PARAKEET}'\n" + voices(tmp_path, english="en-us", german="de"))
    german = spoken("de", "Guten Tag, ich möchte heute Abend mit meiner Familie in die Stadt gehen.")

    def answer(caller, audio):
        caller.append(audio)
        events = caller.until("response.done")
        assert audio_of(events)
        caller.send("output_audio_buffer.clear")
        return events[-1]["response"], words(text_of(events))

    free, named = (call(server, session={"audio": {"output": {"voice": voice}}}) for voice in ("marin", "english"))
    (followed, answered), (kept, _), (back, said) = (
        answer(free, german),
        answer(named, german),
        answer(free, turn("france")),
    )
    assert [reply["audio"]["output"]["voice"] for reply in (followed, kept, back)] == ["german", "english", "marin"]
    assert followed["usage"]["input_tokens"] > kept["usage"]["input_tokens"] and "paris" in said
    assert {"ich", "die", "und", "ist", "mit", "nicht", "das"} & set(answered), answered
