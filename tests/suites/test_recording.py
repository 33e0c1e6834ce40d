"""Recordings of calls: what is in them, their limits, and a disk that takes no more."""

import contextlib
import json
import os
import resource
import signal
import subprocess
import time
import uuid

import numpy as np
import pytest
import soundfile
import soxr
from caller import BINARY, PATIENCE, RATE, STORY, audio_of, silence, speech, text_of, transcribe, turn, unpcm, words
from test_http import sdk
from twilio_standin import SPEECH, TOKEN, Phone, serving_telephones, skip_to, wait_for
from watching import metrics, wait_until_idle
from webrtc_caller import CALLS, WebrtcCaller, post

FILE_RATE = 16_000
CALLER, ASSISTANT = 0, 1
DAY = 86_400


@pytest.fixture(scope="module")
def studio(tmp_path_factory):
    home = tmp_path_factory.mktemp("studio")
    tables = f'auth_token = "{TOKEN}"\n[recording]\nfolder = "{home}/recordings"'
    # A log of its own is short enough for the limit on files' size that one test sets.
    with (home / "log").open("w") as log, serving_telephones(home, tables, stderr=log) as running:
        running.folder, running.log = home / "recordings", home / "log"
        yield running


def recording(folder, name):
    """The sound and the transcript of a session or call."""
    [path] = folder.glob(f"*{name}*.wav")
    sound, rate = soundfile.read(path, dtype="float32")
    assert (rate, sound.shape[1]) == (FILE_RATE, 2)
    return sound, [json.loads(line) for line in path.with_suffix(".jsonl").read_text().splitlines()]


def during(sound, line):
    return sound[int(line["start"] * FILE_RATE) : int(line["end"] * FILE_RATE)]


def said(server, sound):
    return words(transcribe(server, soxr.resample(sound, FILE_RATE, RATE)))


def likeness(sound, part):
    """The correlation of `part` with the stretch of `sound` that is most like it."""
    size = sound.size + part.size
    start = np.fft.irfft(np.fft.rfft(sound, size) * np.fft.rfft(part, size).conj(), size).argmax()
    return np.corrcoef(np.pad(sound, (0, 2 * part.size))[start : start + part.size], part)[0, 1]


def open_session(call, server):
    caller = call(server, session={})
    return caller, caller.events[0]["session"]["id"]


def is_answered(caller, country, capital):
    caller.append(turn(country))
    return capital in text_of(events := caller.until("response.done")) and audio_of(events)


def test_nothing_is_recorded_by_default(server, studio, call):
    for each, count in [(server, 0), (studio, 1)]:
        caller, _ = open_session(call, each)
        assert metrics(each)["actors recording"] == count
        caller.socket.close()


def test_a_telephone_call_is_recorded_as_each_side_heard_it(studio, call):
    with Phone(studio, sticks_at_ms=3000, greeting=SPEECH) as phone:
        wait_for(lambda: phone.played_ms == 3000)
        heard_ms = phone.echoed_ms[-1]
        sideband = call(studio, query=f"call_id={phone.call_sid}")
        phone.say("france")
        skip_to(sideband, "output_audio_buffer.stopped")
    wait_until_idle(studio)
    sound, lines = recording(studio.folder, phone.call_sid)
    greeting, question, answer = lines
    assert [line["speaker"] for line in lines] == ["assistant", "caller", "assistant"]
    assert greeting["start"] < question["end"] <= answer["start"] + 0.5 < answer["end"]

    assert len(during(sound, greeting)) / 16 >= heard_ms - 2 and SPEECH.startswith(greeting["text"])
    assert abs(len(words(greeting["text"])) - len(said(studio, during(sound, greeting)[:, ASSISTANT]))) <= 1
    assert len(words(greeting["text"])) > 4
    unheard = during(sound, {"start": greeting["end"] + 0.01, "end": answer["start"]})
    assert unheard.size and not unheard[:, ASSISTANT].any()
    assert np.count_nonzero(during(sound, greeting)[:, ASSISTANT]) / 16 <= heard_ms
    assert likeness(sound[:, ASSISTANT], unpcm(phone.heard(FILE_RATE))[: FILE_RATE // 2]) > 0.8

    asked = words("What is the capital of France?")
    assert words(question["text"]) == said(studio, during(sound, question)[:, CALLER]) == asked
    assert "Paris" in answer["text"] and "paris" in said(studio, during(sound, answer)[:, ASSISTANT])
    assert not during(sound, {"start": 0, "end": greeting["start"] + 1})[:, CALLER].any()


def test_a_websocket_is_recorded_up_to_its_truncation_and_privately(studio, call):
    caller, name = open_session(call, studio)
    reply = unpcm(is_answered(caller, "france", "Paris"))
    item_id = caller.events[-1]["response"]["output"][0]["id"]
    caller.send("conversation.item.truncate", item_id=item_id, content_index=0, audio_end_ms=800)
    remembered = caller.remembered(item_id)
    # What has not had the time to play is not recorded.
    time.sleep(0.9)
    caller.socket.close()
    wait_until_idle(studio)
    sound, [_, answer] = recording(studio.folder, name)
    assert answer["text"] == remembered != text_of(caller.events)
    assert 600 < np.count_nonzero(sound[:, ASSISTANT]) / 16 <= 800
    assert likeness(sound[:, CALLER], speech("france", FILE_RATE)) > 0.98
    assert likeness(sound[:, ASSISTANT], soxr.resample(reply, RATE, FILE_RATE)[: FILE_RATE // 4]) > 0.9
    assert [path.stat().st_mode & 0o777 for path in studio.folder.glob(f"*{name}*")] == [0o600, 0o600]


def test_a_webrtc_call_is_recorded_up_to_its_hang_up(studio):
    with contextlib.closing((caller := WebrtcCaller()).socket):
        caller.dial(studio).write(STORY)
        caller.send("response.create", response={"instructions": "", "max_output_tokens": 100})
        whole = text_of(caller.until("response.done"))
        caller.wait_until_heard(1)
        post(studio, f"{CALLS}/{caller.call_id}/hangup").raise_for_status()
        wait_until_idle(studio)
    sound, [story] = recording(studio.folder, caller.call_id)
    assert whole.startswith(story["text"]) and story["text"] != whole
    assert said(studio, sound[:, ASSISTANT])[:2] == words(whole)[:2]


def test_http_requests_and_sessions_with_no_sound_leave_no_file(studio, call):
    wait_until_idle(studio)
    before = set(studio.folder.iterdir())
    assert sdk(studio).audio.speech.create(model="m", voice="alloy", input="Hello.", response_format="pcm").content
    caller, _ = open_session(call, studio)
    assert text_of(caller.ask("Say hello.", output_modalities=["text"]))
    caller.socket.close()
    wait_until_idle(studio)
    assert set(studio.folder.iterdir()) == before


@pytest.mark.parametrize("room", [0, 320_000], ids=["from-the-start", "part-way"])
def test_a_full_disk_ends_the_recording_and_never_the_call(studio, call, room):
    """RLIMIT_FSIZE stands in for it, since it needs no privilege. It also sends SIGXFSZ, which by default kills."""
    limits = resource.prlimit(studio.process.pid, resource.RLIMIT_FSIZE)
    before = metrics(studio)
    caller, name = open_session(call, studio)
    resource.prlimit(studio.process.pid, resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        assert is_answered(caller, "france", "Paris")
        caller.append(silence(15))
        wait_for(lambda: metrics(studio)["recordings_total failed"] == before["recordings_total failed"] + 1)
        assert is_answered(caller, "italy", "Rome")
    finally:
        resource.prlimit(studio.process.pid, resource.RLIMIT_FSIZE, limits)
    caller.socket.close()
    if room:
        assert f"{name} has stopped, and its call goes on" in studio.log.read_text()
        assert likeness(recording(studio.folder, name)[0][:, CALLER], speech("france", FILE_RATE)) > 0.98

    later, name = open_session(call, studio)
    later.append(silence(1))
    later.sync()
    later.socket.close()
    wait_until_idle(studio)
    assert len(recording(studio.folder, name)[0]) > FILE_RATE / 2
    assert metrics(studio)["recordings_total completed"] == before["recordings_total completed"] + 1


def plant(folder, days, size):
    """A recording's two files, of this age and this size together."""
    paths = {folder / f"20200101T000000Z-sess_{name}.{end}" for name in [uuid.uuid4().hex] for end in ("wav", "jsonl")}
    for path in paths:
        path.write_bytes(bytes(size // 2))
        os.utime(path, (time.time() - days * DAY,) * 2)
    return paths


def test_a_file_stops_at_its_limit_and_old_recordings_are_deleted(start_server, call, tmp_path):
    (folder := tmp_path / "recordings").mkdir()
    kept, _ = plant(folder, 6.5, 100), plant(folder, 7.5, 100)
    (foreign := folder / "holiday.wav").touch()
    os.utime(foreign, (0, 0))
    limits = "max_file_bytes = 320_044\nkeep_days = 7\nmax_total_bytes = 0"
    server = start_server(f'[recording]\nfolder = "{folder}"\n{limits}')
    wait_for(lambda: set(folder.iterdir()) == kept | {foreign})

    caller, name = open_session(call, server)
    assert is_answered(caller, "france", "Paris")
    caller.append(silence(15))
    wait_for(lambda: metrics(server)["recordings_total size_limit"] == 1)
    assert is_answered(caller, "italy", "Rome")
    sound, lines = recording(folder, name)
    assert len(sound) == 5 * FILE_RATE and max(path.stat().st_size for path in folder.iterdir()) == 320_044
    assert "France" in lines[0]["text"] and "Italy" not in str(lines)


def test_the_oldest_go_when_the_folder_is_too_large_and_a_shutdown_finishes_a_recording(start_server, call, tmp_path):
    (folder := tmp_path / "recordings").mkdir()
    newest, newer, *_ = (plant(folder, days, 400_000) for days in (100, 200, 300, 400))
    server = start_server(f'[recording]\nfolder = "{folder}"\nkeep_days = 0\nmax_total_bytes = 1_000_000', dies=True)
    wait_for(lambda: set(folder.iterdir()) == newest | newer)

    caller, name = open_session(call, server)
    caller.append(turn("france"))
    caller.until("response.done")
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(PATIENCE) == 0
    assert [line["speaker"] for line in recording(folder, name)[1]] == ["caller", "assistant"]


def test_a_folder_that_cannot_be_made_stops_the_server_at_its_start(tmp_path):
    (config := tmp_path / "config.toml").write_text(f'recording.folder = "{config}/recordings"')
    command = [BINARY, "serve", "--port", "0", "--config", config]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 1 and "recording.folder: cannot write to" in result.stderr
