"""Audio and picture files as people really have them, uploaded to a server and given to the command line."""

import base64
import io
import os
import shutil
import subprocess

import numpy as np
import pytest
import soundfile
from caller import words
from pictures import CAT
from PIL import Image
from playwright.sync_api import sync_playwright
from test_cli import succeed
from test_http import FRANCE, QUESTION, sdk

SECONDS = soundfile.info(FRANCE).duration


@pytest.fixture
def made(tmp_path):
    def make(options, *inputs):
        """The question, as ffmpeg writes it to a file, or to a pipe if the options end in "-"."""
        target = [] if options.endswith(" -") else [tmp_path / "made"]
        command = ["ffmpeg", "-y", "-v", "error", "-i", FRANCE, *inputs, *options.split(), *target]
        piped = subprocess.run(command, capture_output=True, check=True).stdout
        return piped or target[0].read_bytes()

    return make


@pytest.fixture
def built_in(made, tmp_path):
    """Files that need no ffmpeg, each with how many times it asks the question."""
    noise = np.random.default_rng(1).integers(0, 256, (850, 850, 3), dtype=np.uint8)
    Image.fromarray(noise).save(tmp_path / "cover.png")
    covered = made("-map 0 -map 1 -c:v copy -f mp3", "-i", tmp_path / "cover.png")
    assert len(covered) > 2e6
    wav = made("-bitexact -f wav")
    return {
        "a variable bit rate, piped": (made("-ar 44100 -q:a 0 -f mp3 -"), 1),
        "joined": (made("-q:a 2 -f mp3") + made("-ac 2 -ar 44100 -f mp3"), 2),
        "covers": (covered * 2, 2),
        "RF64": (made("-rf64 always -f wav"), 1),
        "a WAV with lengths of zero": (wav[:4] + bytes(4) + wav[8:40] + bytes(4) + wav[44:], 1),
        "a piped WAV": (made("-f wav -"), 1),
        "a piped FLAC": (made("-f flac -"), 1),
        "5.1 WAV": (made("-ac 6 -f wav"), 1),
        "out of phase": (made("-af pan=stereo|c0=c0|c1=-1*c0 -f flac"), 1),
        "AIFF": (made("-f aiff"), 1),
        "AAC": (made("-f ipod"), 1),
    }


def assert_heard(server, name, file, times=1):
    heard = sdk(server).audio.transcriptions.create(model="m", file=file, response_format="verbose_json")
    assert heard.duration == pytest.approx(times * SECONDS, abs=0.2 * times), name
    assert words(heard.text) == words(" ".join([QUESTION] * times)), name


def test_common_files_are_heard_whole_with_no_ffmpeg(start_server, built_in):
    # Whisper writes a repeated sentence only once.
    tables = "[hearing]\nmodel = 'nvidia/parakeet-tdt-0.6b-v3'\n[sight]\nenabled = false"
    server = start_server(tables, env=os.environ | {"PATH": ""})
    for name, (file, times) in built_in.items():
        assert_heard(server, name, file, times)


def test_other_files_are_heard_whole_through_ffmpeg(server, made):
    for options in [
        "-c:a libopus -f mp4",
        "-c:a alac -f ipod",
        "-ac 6 -f ipod",
        "-ar 8000 -c:a gsm_ms -f wav",
        "-ar 48000 -f ac3",
        "-af pan=stereo|c0=c0|c1=-1*c0 -f webm",
    ]:
        assert_heard(server, options, made(options))
    assert_heard(server, "chained Ogg", made("-f ogg") + made("-f opus"), 2)


@pytest.mark.parametrize("kind", ["audio/mp4;codecs=opus", "audio/webm;codecs=opus"])
def test_what_a_browser_records_is_heard(server, kind):
    record = """async ([wav, mimeType]) => {
        const context = new AudioContext(), pieces = [];
        const buffer = await context.decodeAudioData(Uint8Array.from(atob(wav), (c) => c.charCodeAt(0)).buffer);
        const source = new AudioBufferSourceNode(context, { buffer }), line = context.createMediaStreamDestination();
        const recorder = new MediaRecorder(line.stream, { mimeType });
        source.connect(line);
        source.onended = () => recorder.stop();
        recorder.ondataavailable = (event) => pieces.push(event.data);
        recorder.start(500);
        source.start();
        await new Promise((resolve) => (recorder.onstop = resolve));
        return Array.from(new Uint8Array(await new Blob(pieces).arrayBuffer()));
    }"""
    samples, rate = soundfile.read(FRANCE)
    soundfile.write(wav := io.BytesIO(), np.pad(samples, rate // 2), rate, format="WAV")
    with sync_playwright() as playwright:
        flags = ["--autoplay-policy=no-user-gesture-required"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
        file = bytes(page.evaluate(record, [base64.b64encode(wav.getvalue()).decode(), kind]))
    assert words(sdk(server).audio.transcriptions.create(model="m", file=file).text) == words(QUESTION)


def test_a_files_name_is_only_a_name(server, made, tmp_path):
    picture, question = tmp_path / "50%d off.webp", tmp_path / "-i %03d: take.m4a"
    Image.open(CAT).save(picture)
    question.write_bytes(made("-c:a alac -f ipod"))
    assert "cat" in words(succeed("talk", "--text", "What animal is this?", "--image", picture, "--url", server.url))
    assert "Paris" in succeed("talk", question, "--url", server.url)
