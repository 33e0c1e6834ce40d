"""Qwen3-Omni on the tiny random checkpoint that transformers saved: each stage against it, and then the real server.

Its words and sounds are nonsense, so a reply is judged by whether it is the very one that transformers made.
"""

import base64
import gzip
import json
import struct
import subprocess
import time

import numpy as np
import pytest
import soundfile
import standin
from caller import BINARY, ROOT, SPEECH, audio_of, of_type, text_of, turn, unpcm
from conftest import serving
from pictures import CAT, COFFEE, encode
from test_video import Chat, heard
from watching import wait_until_idle

FIXTURES = ROOT / "tests/fixtures/qwen3-omni"
SETTINGS = f"""
compute = {{device = "cpu", weights = "f32"}}
session.max_reply_tokens = 5
server.max_talking = 64
sight.picture_tokens = 12
thinker = {{model = "{FIXTURES / "checkpoint"}", context_tokens = 1024}}
talker = {{model = "{FIXTURES / "checkpoint"}", voices = ["Ethan", "Chelsie"], noise = 0.0}}
"""
MANUAL = {"instructions": "Hi.", "audio": {"input": {"turn_detection": None, "transcription": {}}}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = tmp_path_factory.mktemp("omni") / "config.toml"
    config.write_text(SETTINGS)
    with serving(config) as running:
        yield running


def recorded(name):
    data = (FIXTURES / "expected.bin").read_bytes()
    start = 8 + struct.unpack_from("<Q", data)[0]
    entry = json.loads(data[8:start])[name]
    first, last = entry["data_offsets"]
    return np.frombuffer(data[start + first : start + last], {"F32": "<f4", "F16": "<f2"}[entry["dtype"]])


def assert_is_the_reference(case, events):
    """The reference's talker never reads the last token that its thinker wrote, so the server is to stop before it."""
    characters = ["\n", *map(chr, range(32, 127))]
    assert text_of(events) == "".join(characters[int(token)] for token in recorded(f"{case}.tokens")[-6:-1])
    expected = recorded(f"{case}.waveform").astype(np.float32)
    audio = unpcm(audio_of(events))[: len(expected)]
    assert len(audio) == len(expected) and np.abs(audio - expected).max() < 0.01


def with_history(caller):
    caller.write("A")
    caller.write("", item={"role": "assistant", "content": [{"type": "output_text", "text": "B"}]})
    return caller


def test_every_stage_matches_transformers_on_the_cpu_and_on_a_gpu():
    assert standin.unit_tests("qwen3_omni", standin.driver()) == 20


def test_a_cache_works_past_32_bit_indices():
    assert standin.unit_tests("past_32_bit_indices", standin.driver(memory_mb=10 << 10)) == 2


def test_a_written_question_gets_the_words_and_sound_of_transformers(call):
    events = with_history(call(session=MANUAL)).ask("What?")
    assert_is_the_reference("text", events)
    # Sound starts after four frames of 80 ms.
    assert len(base64.b64decode(of_type(events, "audio.delta")[0]["delta"])) // 2 == 4 * 1920 - 555
    other = with_history(call(session=MANUAL)).ask("What?", audio={"output": {"voice": "chelsie"}})
    assert text_of(other) == text_of(events) and audio_of(other) != audio_of(events)


def test_the_thinker_hears_speech_itself_and_whisper_transcribes_it(call):
    # At the models' own rate, so that the samples are the reference's.
    audio = {"input": MANUAL["audio"]["input"] | {"format": {"type": "audio/pcm", "rate": 16_000}}}
    caller = with_history(call(dialect=None))
    caller.update(type="realtime", instructions="Hi.", audio=audio)
    samples = soundfile.read(SPEECH / "number.flac", dtype="int16")[0].tobytes()
    caller.write("", item={"content": [{"type": "input_audio", "audio": base64.b64encode(samples).decode()}]})
    caller.send("response.create")
    events = caller.until("response.done")
    assert "number" in of_type(events, "transcription.completed")[0]["transcript"]
    assert_is_the_reference("audio", events)


def test_a_picture_is_seen_at_its_own_proportions(call):
    caller = with_history(call(session=MANUAL))
    url = "data:image/png;base64," + base64.b64encode((FIXTURES / "cat.png").read_bytes()).decode()
    caller.write("", item={"content": [{"type": "input_image", "image_url": url}]})
    events = caller.ask("What?")
    assert events[-1]["response"]["usage"]["input_tokens"] == len(recorded("image.tokens")) - 6
    assert_is_the_reference("image", events)


def test_a_video_query_is_answered_aloud_with_its_sound_among_its_frames_or_after_them(server):
    def answer(**config):
        with Chat(server, enable_frame_filter=False, **config) as chat:
            for picture in [CAT, COFFEE]:
                chat.send("video.frame", data=encode(picture))
            chat.send("audio.chunk", data=heard("animal"))
            chat.send("video.query", text="What?")
            events = chat.until("response.output_audio.done")
        assert "error" not in [event["type"] for event in events] and of_type(events, "output_audio.delta")
        return of_type(events, "text.done")[0]["text"], [event["data"] for event in of_type(events, "audio.delta")]

    assert answer() == answer(use_audio_in_video=True) != answer(use_audio_in_video=False)


def test_a_turn_is_answered_and_talking_over_the_reply_cuts_its_history(server, call):
    caller = call(session={"max_output_tokens": 400})
    # Random weights seldom write a space. This reply has two words, which end 0.3 and 1.3 s into its sound.
    caller.append(turn("interruption"))
    events = caller.until("audio.delta")
    time.sleep(0.3)
    events += caller.until("response.done")
    item_id, text = events[-1]["response"]["output"][0]["id"], text_of(events)
    caller.append(turn("france"))
    caller.until("speech_started")
    heard = caller.remembered(item_id)
    assert heard and text.startswith(heard) and len(heard) < len(text)
    assert audio_of(caller.until("response.done"))
    caller.socket.close()
    wait_until_idle(server)


def test_replies_that_are_cancelled_as_they_speak_give_the_talker_its_cache_back(tmp_path, call):
    # It holds 5,129 tokens, and each of these prompts takes 600 of them.
    (tmp_path / "config.toml").write_text(SETTINGS.replace("noise = 0.0", "noise = 0.0, mailbox = 2"))
    with serving(tmp_path / "config.toml") as server:
        statuses = []
        for _ in range(16):
            caller = call(server, session=MANUAL | {"max_output_tokens": 400})
            caller.write("What? " * 100)
            caller.send("response.create")
            caller.next("audio.delta")
            caller.send("response.cancel")
            statuses.append(caller.next("response.done")["response"]["status"])
            caller.socket.close()
        assert statuses.count("cancelled") > 10 and "failed" not in statuses, statuses


def test_the_full_size_model_is_refused_by_a_card_of_40_gb_before_any_download(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads(gzip.decompress((FIXTURES / "full-size.json.gz").read_bytes()))["config"])
    )

    def last_line(gibibytes, voice="aiden"):
        profile = (ROOT / "configs/qwen3-omni.toml").read_text().replace("aiden", voice)
        profile = profile.replace("Qwen/Qwen3-Omni-30B-A3B-Instruct", str(tmp_path))
        profile = profile.replace("openai/whisper-small", "openai/whisper-base")
        (tmp_path / "serve.toml").write_text(profile)
        command = [BINARY, "serve", "--port", "0", "--config", tmp_path / "serve.toml"]
        card = standin.environment(memory_mb=gibibytes << 10)
        return subprocess.run(command, capture_output=True, text=True, env=card, timeout=60).stderr.splitlines()[-1]

    assert "it needs 41.6 GB of memory" in last_line(37)
    assert last_line(79, "nobody").endswith('talker.voices has "nobody", and its speakers are aiden, chelsie, ethan')
    assert "has no file" in last_line(79)
