"""MiniCPM-o, on a tiny checkpoint and with a real voice. `minicpm_puppet.py` says what it does."""

import asyncio
import base64
import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import soundfile
import soxr
import standin
from caller import ROOT, SPEECH, audio_of, of_type, pcm, silence, speech, text_of, transcribe, turn, unpcm, words
from conftest import serving
from minicpm_puppet import write_minicpm
from pictures import DAMAGED, encode, grey
from PIL import Image
from puppet import FIXTURES, tone
from test_eval import Desk, antiphon, film
from test_languages import voices
from test_native_duplex import WEATHER, statuses
from test_video import Chat
from watching import metrics, wait_until_idle

RATE, VOICE_RATE = 16_000, 22_050
REPLY = "Hello there my friend."
QUIET, HIGH = silence(1, RATE), tone(1, 6000, RATE)
BRIGHT, DARK = grey(255), grey(0)


@pytest.fixture(scope="module")
def puppet(tmp_path_factory):
    """From the shipped config."""
    folder = write_minicpm(tmp_path_factory.mktemp("puppet") / "model")
    text = (ROOT / "configs/minicpm-o.toml").read_text().replace("openbmb/MiniCPM-o-4_5", str(folder))
    # Its head has weights of very different sizes, which int8 would round away.
    text = text.replace("[compute]", '[compute]\nweights = "f32"')
    text += '[hearing]\nmodel = "openai/whisper-base"\n[server]\nmax_talking = 8\n[talker]\nnoise = 0.0\n'
    (folder / "config.toml").write_text(text.replace("[session]", "[session]\nresume_grace_s = 1"))
    with serving(folder / "config.toml", "--device", "cpu") as server:
        server.config = (folder / "config.toml").read_text()
        yield server


@pytest.fixture
def native(puppet, call):
    def connect(server=puppet, extra=(), **session):
        session["extra_body"] = {"auto_response": True, **dict(extra)}
        return call(server, dialect="duplex", query="duplex=1&autostart=0", session=session)

    return connect


def unit(caller, samples=QUIET, *frames, **fields):
    caller.append(samples, size=2 * RATE, video_frames=list(frames), **fields)


def listens(events):
    return [event["response"]["metadata"]["unit_index"] for event in of_type(events, "response.listen")]


def test_it_listens_and_then_its_words_are_spoken_across_two_units(native, server):
    caller = native()
    capabilities = caller.events[-1]["session"]["capabilities"]
    assert (capabilities["implementation_level"], capabilities["chunk_period_ms"]) == ("model_native_duplex", 1000)
    assert capabilities["optional_input_modalities"] == ["video"]
    for samples in [QUIET, QUIET, HIGH]:
        unit(caller, samples)
    # Its first words are heard before the next unit has come, but for one that is unfinished.
    events = caller.until("audio.delta")
    assert (listens(events), text_of(events)) == ([0, 1], "Hello there my")
    unit(caller)
    events += caller.until("response.done")
    assert (text_of(events), statuses(events)) == (REPLY, ["completed"])
    assert words(transcribe(server, pcm(soxr.resample(unpcm(audio_of(events)), VOICE_RATE, 24_000)))) == words(REPLY)

    done = events[-1]["response"]
    caller.send("playback.ack", response_id=done["id"], played_ms=500, committed_ms=500, truncate=True)
    caller.next("playback.acknowledged")
    assert caller.remembered(done["output"][0]["id"]).strip() in ["Hello", "Hello there"]


def test_callers_share_steps_and_turns_that_follow_at_once_are_each_a_response(puppet, native):
    def burst(caller):
        caller.append(np.concatenate([HIGH, QUIET] * 3))
        assert [text_of(caller.until("response.done")) for _ in range(3)] == [REPLY] * 3

    def stop_sending(caller):
        # The server feeds the silence in which the turn ends.
        unit(caller, HIGH)
        assert text_of(caller.until("response.done")) == REPLY

    def read(caller):
        caller.update(modalities=["text"], voice="en_US-ljspeech-medium")
        caller.append(np.concatenate([HIGH, QUIET]))
        events = caller.until("response.done")
        assert (text_of(events), audio_of(events)) == (REPLY, b"")

    callers = [native() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for done in [pool.submit(*pair) for pair in zip([burst, burst, stop_sending, read], callers, strict=True)]:
            done.result()
    for caller in callers:
        caller.send("session.close")
    wait_until_idle(puppet)


@pytest.mark.parametrize(
    ("window", "remarks"),
    [
        ({"sliding_window_mode": "context", "context_max_units": 2}, 3),
        ({"basic_window_high_tokens": 140, "basic_window_low_tokens": 100}, 5),
        ({"sliding_window_mode": "off"}, 8),
    ],
)
def test_it_speaks_up_about_a_frame_until_that_leaves_its_window(native, window, remarks):
    caller = native(extra=window)
    unit(caller, QUIET, DARK)
    assert listens(caller.sync()) == [0]
    # The newest frame of a unit is the one that it sees.
    unit(caller, QUIET[:8000], DARK)
    unit(caller, QUIET[:8000], BRIGHT)
    caller.append(np.tile(QUIET, 7))
    events = caller.sync()
    while caller.open_responses:
        events.append(caller.receive())
    assert text_of(events) == "Light." * remarks


def test_a_mosaic_is_seen_too_and_a_damaged_frame_costs_only_itself(native):
    caller = native()
    unit(caller, QUIET, DAMAGED)
    assert caller.next("error")["error"]["code"] == "invalid_video_frames"
    unit(caller, QUIET, encode(Image.new("L", (200, 100), 0)), DARK)
    assert listens(caller.sync()) == [0, 1]
    unit(caller, QUIET, DARK, BRIGHT)
    assert text_of(caller.until("response.done")) == "Light."


def test_force_listen_overrides_the_draw_and_ends_a_turn(native):
    caller = native(extra={"force_listen_count": 2})
    caller.append(np.concatenate([HIGH, HIGH, QUIET]))
    assert listens(caller.sync()) == [0, 1, 2]
    unit(caller, HIGH)
    unit(caller, HIGH, force_listen=True)
    events = caller.until("response.done")
    assert (text_of(events), statuses(events)) == ("Hello there my fri", ["completed"])
    unit(caller)
    assert listens(caller.sync())[-1:] == [5]


def test_force_listen_holds_for_a_unit_that_a_commit_cuts_short(native):
    caller = native()
    unit(caller, HIGH[:-100], force_listen=True)
    caller.send("input_audio_buffer.commit")
    assert not of_type(caller.until("response.listen"), "response.created")


def test_a_turn_is_spoken_by_a_voice_of_its_language(puppet, native, tmp_path):
    (tmp_path / "config.toml").write_text(
        puppet.config.replace("[talker]\n", voices(tmp_path, mandarin="cmn", english="en-us"))
    )
    with serving(tmp_path / "config.toml", "--device", "cpu") as server:

        def say(**session):
            caller = native(server, **session)
            caller.append(np.concatenate([HIGH, QUIET]))
            events = caller.until("response.done")
            assert text_of(events) == REPLY
            return audio_of(events)

        # The first voice is the default.
        unnamed, english, mandarin = say(), say(voice="english"), say(voice="mandarin")
        assert len(unnamed) == len(english) != len(mandarin)


@pytest.mark.parametrize("how", ["response.cancel", "barge_in", "speech"])
def test_a_barge_in_stops_the_voice_and_the_models_turn(native, how):
    caller = native(overlap_policy="barge_in_on_speech" if how == "speech" else "listen_only")
    caller.append(np.tile(HIGH, 4))
    # A cancel passes audio that waits, and a tone after it would begin another turn.
    if not audio_of(caller.sync()):
        caller.next("audio.delta")
    if how == "speech":
        caller.append(np.resize(turn("france", RATE), 3 * RATE) + np.tile(HIGH, 3) * (np.arange(3 * RATE) < RATE))
    else:
        caller.send(how)
    assert statuses(caller.until("response.done")) == ["cancelled"]
    caller.append(np.tile(QUIET, 2))
    assert not of_type(caller.sync(), "response.created")
    caller.append(np.concatenate([HIGH, QUIET]))
    assert text_of(caller.until("response.done")) == REPLY


@pytest.mark.parametrize(
    ("session", "cause"),
    [
        ({"ref_audio": "data:audio/wav;base64,AAAA"}, "cannot be cloned"),
        ({"tools": [WEATHER]}, "at most 0 tools"),
        ({"extra_body": {"chunk_period_ms": 80}}, "unit is 1000 ms"),
        ({"extra_body": {"basic_window_low_tokens": 9000}}, "must be less than basic_window_high_tokens"),
        ({"extra_body": {"context_max_units": 0}}, "context_max_units must be at least 1"),
    ],
)
def test_what_its_loop_cannot_do_is_refused_by_name(native, session, cause):
    caller = native()
    caller.send("session.update", session=session)
    assert cause in caller.next("error")["error"]["message"]
    caller.append(np.concatenate([HIGH, QUIET]))
    assert text_of(caller.until("response.done")) == REPLY


def test_with_no_window_a_full_context_starts_afresh(native):
    caller = native(extra={"sliding_window_mode": "off"})
    caller.append(np.tile(QUIET, 640), size=1 << 20)
    assert "context of 8192 is full; the model starts afresh" in caller.next("error")["error"]["message"]
    caller.append(np.concatenate([HIGH, QUIET]))
    assert text_of(caller.until("response.done")) == REPLY


def test_vllm_omnis_client_sees_listens_and_speech(puppet):
    from vllm_omni.clients.duplex import DuplexClient
    from vllm_omni.clients.minicpmo_4_5 import create_duplex_session_config

    async def run():
        seen, config = [], create_duplex_session_config()
        async with asyncio.timeout(60), DuplexClient(puppet.url, model="minicpm", config=config) as client:
            responses, sound = client.responses(), pcm(np.concatenate([QUIET, HIGH, *[QUIET] * 4]))
            assert await client.stream_pcm(sound, realtime=False, video_frames=[DARK] * 3 + [BRIGHT] * 3) == 6
            while len([own for own in seen if own != "listen"]) < 2:
                response = await anext(responses)
                if response.decision != "listen":
                    assert sum([len(chunk) async for chunk in response.audio()]) > VOICE_RATE // 2
                seen.append("listen" if response.decision == "listen" else response.transcript)
        return seen

    seen = asyncio.run(run())
    assert seen[:2] == ["listen", REPLY] and seen[-1] == "Light."


def test_it_is_also_an_ordinary_thinker_that_hears_and_sees(puppet, call):
    spoken = np.concatenate([speech("france"), tone(1, 6000)])
    caller = call(puppet, session={"audio": {"input": {"turn_detection": None}}})
    assert text_of(caller.ask("What is there?")) == "Nothing"
    caller.append(spoken)
    caller.send("input_audio_buffer.commit")
    caller.send("response.create")
    events = caller.until("response.done")
    assert text_of(events) == "Tone" and audio_of(events)

    with Chat(puppet, modalities=["text"]) as chat:
        chat.send("video.frame", data=BRIGHT)
        chat.send("audio.chunk", data=base64.b64encode(pcm(soxr.resample(spoken, 24_000, RATE))).decode())
        chat.send("video.query", text="And now?")
        assert chat.until("response.text.done")[-1]["text"] == "Both"

    def complete(level):
        # Large enough to be sliced.
        picture = {"url": f"data:image/jpeg;base64,{encode(Image.new('L', (300, 200), level))}"}
        message = {"role": "user", "content": [{"type": "image_url", "image_url": picture}]}
        found = httpx.post(f"{puppet.http}/v1/chat/completions", json={"messages": [message]}, trust_env=False).json()
        assert found["usage"]["prompt_tokens"] > 9 * 6
        return found["choices"][0]["message"]["content"]

    assert [complete(0), complete(255)] == ["Nothing", "Bright"]


@pytest.mark.parametrize("mix", ["question", "soundtrack"])
def test_eval_generate_runs_with_each_mix(puppet, tmp_path, mix):
    desk = Desk(tmp_path)
    soundfile.write(tmp_path / "question.wav", silence(0.5, RATE), RATE)
    soundfile.write(tmp_path / "sound.wav", np.concatenate([QUIET, HIGH, QUIET, QUIET]), RATE)
    Image.new("RGB", (64, 48)).save(tmp_path / "black.png")
    (tmp_path / "clip.mp4").unlink()
    film(tmp_path / "clip.mp4", 4, "-i", tmp_path / "sound.wav", picture=tmp_path / "black.png")
    before = metrics(puppet)["batch_size_sum sight"]
    desk.generate(puppet.url, "--mix", mix)
    said, facts = (json.loads(next(desk.responses.glob(f"PR*/1{end}")).read_text()) for end in [".json", ".meta.json"])
    assert (REPLY in json.dumps(said)) == (mix != "question"), said
    assert facts["frame_transport"] != "none" and metrics(puppet)["batch_size_sum sight"] - before >= 3


def test_bench_duplex_times_units_with_pictures_on_random_weights(tmp_path):
    config = json.loads((FIXTURES / "minicpm-o/config.json").read_text()) | {"vocab_size": 8192}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "config.toml").write_text(f'hearing.model = "openai/whisper-base"\nthinker.model = "{tmp_path}"')
    flags = ["--config", tmp_path / "config.toml", "--random-weights", "--sessions", 3, "--seconds", 2]
    found = antiphon("bench", "duplex", SPEECH / "france.flac", "--picture", FIXTURES / "minicpm-o/tall.png", *flags)
    assert "of 6 were late" in found


@pytest.mark.slow
def test_on_cuda_it_agrees_with_its_reference_and_sixteen_share_one_step():
    assert standin.unit_tests("models::minicpm_o::tests::on_cuda", standin.driver()) == 1
