"""The command line."""

import json
import os
import socket
import subprocess
import urllib.error
import urllib.request

import numpy as np
import pytest
import soundfile
from caller import BINARY, RATE, ROOT, SPEECH, pcm, silence, speech, transcribe
from pictures import CAT, COFFEE


def run(*arguments, **environment):
    return subprocess.run(
        [BINARY, *arguments], capture_output=True, text=True, timeout=300, env=os.environ | environment
    )


def succeed(*arguments):
    result = run(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_one_line(result, *causes):
    assert result.returncode != 0 and len(result.stderr.splitlines()) == 1, result.stderr
    assert all(cause in result.stderr for cause in causes), result.stderr


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


@pytest.mark.parametrize(("name", "rate"), [("q.WAV", 44_100), ("q.flac", 8000), ("q.mp3", 22_050), ("q.ogg", 48_000)])
def test_talk_takes_any_common_recording(server, tmp_path, name, rate):
    subprocess.run(
        ["ffmpeg", "-v", "error", "-i", SPEECH / "france.flac", "-ac", "2", "-ar", str(rate), tmp_path / name]
    )
    you, reply, latency = succeed(
        "talk", tmp_path / name, "-o", tmp_path / "reply.wav", "--url", server.url
    ).splitlines()
    assert "France" in you and "Paris" in reply and "ms" in latency
    assert "Paris" in transcribe(server, pcm(soundfile.read(tmp_path / "reply.wav")[0]))


def test_doctor_checks_and_times_the_cpu_with_no_download(tmp_path):
    result = run("doctor", "--device", "CPU", "--time", "tiny", HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path))
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(part in result.stdout for part in ["tiny model: VITS", "All checks passed", "% of memory", "a turn"])


def test_talk_takes_text_and_explains_its_failures(server):
    assert "Rome" in succeed("talk", "--text", "What is the capital of Italy?", "--url", server.url)
    assert_one_line(run("talk", ROOT / "Cargo.toml", "--url", server.url), "Cargo.toml")
    assert_one_line(run("talk", "--text", "Hi", "--voice", "nobody", "--url", server.url), "nobody")
    assert_one_line(run("talk", "--text", "Hi", "--url", f"ws://127.0.0.1:{free_port()}"), "cannot connect")


@pytest.fixture
def clip(tmp_path):
    """Three seconds of coffee, and then three of a cat."""
    stills = [part for photo in (COFFEE, CAT) for part in ("-loop", "1", "-t", "3", "-i", photo)]
    joined = "[0]scale=320:240,setsar=1[a];[1]scale=320:240,setsar=1[b];[a][b]concat"
    subprocess.run(["ffmpeg", "-v", "error", *stills, "-filter_complex", joined, tmp_path / "a: clip.MP4"], check=True)
    return tmp_path / "a: clip.MP4"


def test_talk_shows_an_image_in_any_common_format(server, tmp_path):
    subprocess.run(["ffmpeg", "-v", "error", "-i", CAT, tmp_path / "cat.webp"], check=True)
    ask = ["talk", SPEECH / "animal.flac", "--url", server.url, "--image"]
    assert "cat" in succeed(*ask, tmp_path / "cat.webp").lower()
    (tmp_path / "half.png").write_bytes(CAT.read_bytes()[:9000])
    assert_one_line(run(*ask, tmp_path / "half.png"), "half.png", "cut short")
    assert_one_line(run(*ask, ROOT / "Cargo.toml"), "Cargo.toml", "neither a JPEG nor a PNG")


def test_talk_shows_a_video_whole_or_live(server, clip):
    ask = ["talk", "--url", server.url, "--video", clip, "--text"]
    assert "cat" in succeed(*ask, "What animal is in these pictures?").lower()
    *_, remark = succeed(*ask, "Tell me when you see a cat.", "--live").splitlines()
    assert remark.endswith("I see a cat.") and float(remark.split()[0]) > 3
    assert_one_line(run(*ask, "What is this?", PATH=""), "clip.MP4", "ffmpeg", "not installed")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("[thinker]\nworkrs = 2", "workrs"),
        ("[thinker]\ncache_tokens = 10", "thinker.cache_tokens"),
        ('[thinker]\nmodel = "not a model"', "not a model"),
        ('[hearing]\nmodel = "HuggingFaceTB/SmolLM2-135M-Instruct"', "whisper"),
        ('[hearing]\nlanguage = "klingon"', "klingon"),
        ('[talker]\nvoices = ["en_US-nobody-medium"]', "en_US-nobody-medium"),
        ('[compute]\ninstructions = "mmx"', "mmx"),
    ],
)
def test_a_bad_config_or_model_is_one_line(tmp_path, config, cause):
    (tmp_path / "bad.toml").write_text(config)
    # A first run would also log its downloads.
    assert_one_line(run("serve", "--port", "0", "--config", tmp_path / "bad.toml", RUST_LOG="warn"), cause)


def test_no_network_and_a_taken_port_are_one_line_each(server, tmp_path):
    nowhere = {"HF_HUB_CACHE": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}", "NO_PROXY": "*"}
    assert_one_line(run("serve", "--port", "0", RUST_LOG="warn", **nowhere), "cannot download", "parakeet")
    assert_one_line(run("serve", "--port", server.address.split(":")[1]), "cannot listen")


def test_health_is_503_until_the_models_are_warm():
    port, statuses = free_port(), []
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen([BINARY, "serve", "--port", port, "--config", ROOT / "configs/tiny.toml"]) as process:
        try:
            while 200 not in statuses and process.poll() is None:
                try:
                    statuses.append(opener.open(f"http://127.0.0.1:{port}/health").status)
                except urllib.error.URLError as error:
                    statuses.append(getattr(error, "code", None))
        finally:
            process.terminate()
        assert statuses[-2:] == [503, 200] and process.wait(10) == 0


def test_several_devices_and_workers_give_the_same_answers(server, start_server, tmp_path):
    pools = "".join(f"[{stage}]\nworkers = 2\n" for stage in ["hearing", "talker", "code2wav"])
    pooled = start_server(f"[compute]\nthreads = 2\ndevices = 2\n[thinker]\nworkers = 2\nmailbox = 1\n{pools}")
    questions = [SPEECH / f"{name}.flac" for name in ["france", "italy", "japan", "spain"]]

    def replies(url):
        report = json.loads(
            succeed("bench", "latency", *questions, "--callers", "4", "--turns", "1", "--json", "--url", url)
        )
        assert report["first_sound_ms"]["median"] >= report["first_audio_ms"]["median"] > 0
        return [turn["reply"] for turn in report["turns"]]

    alone = replies(server.url)
    assert replies(pooled.url) == alone and "Tokyo" in alone[2]


def test_bench_latency_waits_for_the_servers_detector(server):
    report = json.loads(
        succeed("bench", "latency", "--detection", "server_vad", "--turns", "1", "--json", "--url", server.url)
    )
    assert report["first_audio_ms"]["median"] > 400 and "Rome" in report["turns"][0]["reply"]


def test_bench_turns_tells_a_stopped_reply_from_one_left_alone(server):
    arguments = ["--scenes", "pause,interruption,echo", "--trials", "1", "--detection", "server_vad", "--json"]
    pause, interruption, echo = json.loads(succeed("bench", "turns", *arguments, "--url", server.url))["scenes"]
    assert pause["ended_turn_in_pause_rate"] == interruption["stop_rate"] == echo["left_alone_rate"] == 1
    assert interruption["stop_ms"]["median"] > 0 == interruption["left_alone_rate"]


def test_bench_turns_plays_a_telephone_line_and_recordings(server):
    def play(scenes, *flags):
        flags = ["--scenes", scenes, "--trials", "1", "--line", "g711", "--json", "--url", server.url, *flags]
        return json.loads(succeed("bench", "turns", *flags))

    report = play("answer,room-voice,quiet,tone,hold,language,correction", "--callers", "2")
    assert [scene["right_rate"] for scene in report["scenes"]] == [1] * 7, report["trials"]
    # A real question is no tone, so these scenes can be failed.
    report = play("tone,hold", SPEECH / "italy.flac")
    assert [scene["right_rate"] for scene in report["scenes"]] == [0, 0]
    assert report["trials"][1]["label"].endswith("italy.flac") and "Italy" in report["trials"][1]["transcripts"][0]


def test_bench_turns_writes_outputs_on_the_inputs_timeline(server, tmp_path):
    sample, question = tmp_path / "turn_taking/1", speech("france")
    sample.mkdir(parents=True)
    soundfile.write(sample / "input.wav", np.append(question, silence(8)), RATE)
    succeed("bench", "turns", "--dataset", tmp_path, "--url", server.url)
    output, _ = soundfile.read(sample / "output.wav")
    assert output.size == question.size + 8 * RATE and not output[: question.size].any()
    assert "Paris" in transcribe(server, pcm(output))


def test_bench_thinker_reports_both_rates():
    arguments = ["--config", ROOT / "configs/tiny.toml", "--prompt", "70", "--reply", "4", "--rounds", "1", "--json"]
    report = json.loads(succeed("bench", "thinker", "--batch", "3", *arguments))
    assert report["prefill_tokens_per_s"] > 0 < report["decode_tokens_per_s"]


def test_bench_hearing_and_speech_time_a_job():
    arguments = ["--config", ROOT / "configs/tiny.toml", "--rounds", "1", "--json"]
    assert json.loads(succeed("bench", "hearing", SPEECH / "france.flac", *arguments))["transcript_ms"] > 0
    report = json.loads(succeed("bench", "speech", "Good morning, everyone.", *arguments))
    assert report["first_chunk_ms"] > 0 < report["speech_s_per_s"]
