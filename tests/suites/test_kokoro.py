"""Kokoro's voices, on the real weights. tests/run takes the voices' files from their makers' npm package."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
import soundfile
import standin
from caller import RATE, ROOT, audio_of, pcm, speech, text_of, transcribe, unpcm, words
from conftest import serving
from huggingface_hub import snapshot_download
from test_cli import assert_one_line, run, succeed

VOICES = ROOT / "target/kokoro-voices"
SHIPPED = tomllib.loads((ROOT / "configs/kokoro.toml").read_text())["talker"]
FILES = [str(VOICES / f"{name}.bin") for name in SHIPPED["voices"]]
SENTENCE = "The old keeper climbed the narrow stairs every evening, and lit the lamp for the boats."


def write_config(folder, model=SHIPPED["model"], voices=FILES):
    """The shipped profile, laid over the tiny one. Whisper starts sooner than Parakeet."""
    settings = {}
    for profile in ["tiny", "whisper", "kokoro"]:
        for table, values in tomllib.loads((ROOT / f"configs/{profile}.toml").read_text()).items():
            settings |= {f"{table}.{key}": value for key, value in values.items()}
    settings |= {"sight.enabled": False, "talker.model": str(model), "talker.voices": voices}
    (folder / "kokoro.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items()))
    return folder / "kokoro.toml"


@pytest.fixture(scope="module")
def kokoro(tmp_path_factory):
    with serving(write_config(tmp_path_factory.mktemp("kokoro"))) as running:
        yield running


def test_a_spoken_question_gets_an_answer_that_can_be_read_back_in_each_accent(kokoro, call):
    sounds = []
    for voice in ["am_michael", "bf_emma"]:
        caller = call(kokoro, session={"audio": {"input": {"turn_detection": None}, "output": {"voice": voice}}})
        caller.append(speech("france"))
        caller.send("input_audio_buffer.commit")
        caller.send("response.create", response={"max_output_tokens": 7})
        events = caller.until("response.done")
        assert "Paris" in text_of(events) and words(transcribe(kokoro, audio_of(events))) == words(text_of(events))
        sounds.append(unpcm(audio_of(events)))
        # The model's own 300 ms of silence are cut off.
        assert np.abs(sounds[-1][: RATE // 20]).max() > 0.004
    assert sounds[0].size != sounds[1].size


def test_a_truncation_keeps_the_words_that_were_played(kokoro, call):
    caller = call(kokoro)
    events = caller.ask("Describe what happens on a farm during one year.")
    item_id, audio = events[-1]["response"]["output"][0]["id"], audio_of(events)
    assert len(audio) > 48 * 4500
    for end_ms in [4500, 3000, 1500]:
        caller.send("conversation.item.truncate", item_id=item_id, content_index=0, audio_end_ms=end_ms)
        remembered, played = words(caller.remembered(item_id)), words(transcribe(kokoro, audio[: 48 * end_ms]))
        assert len(remembered) > 2 and abs(len(remembered) - len(played)) <= 1, (remembered, played)


def test_pull_and_say_find_a_voice_by_its_name_in_a_folder(kokoro, tmp_path):
    from_hub = succeed("pull", "--config", write_config(tmp_path))
    assert all(f"{file} is ready" in from_hub for file in FILES)
    for part in Path(snapshot_download(SHIPPED["model"], local_files_only=True)).iterdir():
        if part.name != "voices":
            (tmp_path / part.name).symlink_to(part)
    (tmp_path / "voices").symlink_to(VOICES)
    config = write_config(tmp_path, tmp_path, SHIPPED["voices"])
    assert "bm_george is ready" in succeed("pull", "--config", config)
    succeed("say", SENTENCE, "--config", config, "-o", tmp_path / "said.wav")
    samples, rate = soundfile.read(tmp_path / "said.wav")
    assert rate == RATE and words(transcribe(kokoro, pcm(samples))) == words(SENTENCE)


def test_a_bad_voice_or_model_is_one_line(tmp_path):
    def say(voice):
        return run("say", "Hi.", "--voice", voice, "--config", config, "-o", tmp_path / "said.wav")

    config = write_config(tmp_path, tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "style_text_to_speech_2"}')
    (tmp_path / "short.bin").write_bytes(bytes(1000))
    assert_one_line(say("af_nobody"), "af_nobody", "no such voice")
    assert_one_line(say("short.bin"), "short.bin", "rows of 256")
    assert_one_line(say(VOICES / "jf_alpha.bin"), "Japanese")
    (tmp_path / "tokenizer.json").write_text('{"model": {"vocab": {"a": 178}}}')
    assert_one_line(say(FILES[0]), "tokenizer.json does not fit")
    (tmp_path / "tokenizer.json").write_text('{"model": {"vocab": {"a": 1}}}')
    (tmp_path / "onnx").mkdir()
    # A graph with nothing in it.
    (tmp_path / "onnx/model.onnx").write_bytes(b"\x3a\x00")
    assert_one_line(say(FILES[0]), "its graph has no tensor")


def test_bench_speech_runs_on_random_weights_with_no_voice_file(tmp_path):
    config = write_config(tmp_path, voices=["af_nobody"])
    figures = succeed("bench", "speech", "Hi.", "--config", config, "--rounds", "1", "--random-weights", "--json")
    assert json.loads(figures)["speech_s_per_s"] > 0


def test_on_a_gpu_a_batch_equals_its_members_and_takes_the_launches_of_one():
    assert standin.unit_tests("a_batch_of_clauses_on_a_gpu", standin.driver()) == 1
