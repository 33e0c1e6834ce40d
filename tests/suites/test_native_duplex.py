"""Models that listen and speak in one step, on tiny checkpoints. `puppet.py` says what its VoiceChat does."""

import asyncio
import importlib
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import soundfile
import standin
from caller import RATE, SPEECH, audio_of, of_type, pcm, silence, speech, text_of, transcribe, turn, words
from conftest import serving
from playwright.sync_api import expect
from puppet import FIXTURES, REPLY, tone, write_kyutai, write_voicechat
from test_console import console
from test_eval import Desk, antiphon
from watching import metrics
from websockets.exceptions import ConnectionClosed, InvalidStatus

WEATHER = {"type": "function", "name": "get_weather", "parameters": {"type": "object"}}
HEARING = 'hearing.model = "openai/whisper-base"\ncompute.device = "cpu"\n'


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_voicechat(tmp_path_factory.mktemp("puppet") / "voicechat")


@pytest.fixture(scope="module")
def puppet(checkpoint):
    config = checkpoint.parent / "config.toml"
    config.write_text(f'{HEARING}thinker.model = "{checkpoint}"\nserver.max_talking = 16')
    with serving(config) as server:
        yield server


def statuses(events):
    return [event["response"]["status"] for event in of_type(events, "response.done")]


def play(caller, samples):
    """At the pace of speech."""
    began = time.monotonic()
    for start in range(0, len(samples), 1920):
        time.sleep(max(0, began + start / RATE - time.monotonic()))
        caller.append(samples[start : start + 1920])


def test_four_callers_overlap_with_a_barge_in_a_call_and_one_who_stalls_and_bursts(puppet, call):
    def listen(caller):
        play(caller, np.concatenate([tone(0.8), silence(2.8)]))
        events = caller.until("response.done")
        # Every frame of the turn has its sound.
        assert (text_of(events), len(audio_of(events)) // 2) == (REPLY, 25 * 1920)

    def barge_in(caller):
        play(caller, np.concatenate([tone(0.4), silence(0.8), tone(0.4), silence(2.8)]))
        first, second = caller.until("response.done"), caller.until("response.done")
        assert [text_of(first), text_of(second)] == ["Hello there my friend", REPLY]
        assert statuses(first + second) == ["completed"] * 2

    def ask_the_weather(caller):
        caller.update(tools=[WEATHER], instructions="Use the tools.")
        play(caller, np.concatenate([silence(0.4), tone(0.16, 6000), silence(0.8)]))
        [made] = caller.next("response.done")["response"]["output"]
        assert (made["name"], json.loads(made["arguments"])) == ("get_weather", {"city": "Paris"})
        # It sends no more audio, so the server feeds the silence in which the result is read.
        result = {"type": "function_call_output", "call_id": made["call_id"], "output": "1" * 40}
        caller.send("conversation.item.create", item=result | {"output": "x" * 5000})
        assert "4096 bytes" in caller.next("error")["error"]["message"]
        caller.send("conversation.item.create", item=result)
        caller.send("response.create")
        assert text_of(caller.until("response.done")) == "Sunny again"

    def stall_and_burst(caller):
        caller.append(tone(0.4))
        time.sleep(1)
        caller.append(np.concatenate([tone(0.4), silence(20), tone(0.4), silence(3)]))
        assert [text_of(caller.until("response.done")) for _ in range(2)] == [REPLY] * 2

    before = metrics(puppet)
    with ThreadPoolExecutor(4) as pool:
        scripts = [listen, barge_in, ask_the_weather, stall_and_burst]
        for done in [pool.submit(script, call(puppet)) for script in scripts]:
            done.result()
    assert metrics(puppet)["batch_size_sum thinker"] - before["batch_size_sum thinker"] > 400


def test_its_capabilities_and_decisions_are_a_duplex_models(puppet, call):
    session = {"extra_body": {"auto_response": True}, "sample_rate_hz": 16_000}
    caller = call(puppet, dialect="duplex", query="duplex=1&autostart=0", session=session)
    capabilities = caller.events[-1]["session"]["capabilities"]
    assert capabilities["implementation_level"] == "model_native_duplex"
    assert capabilities["supports_model_native_turn_policy"] and not capabilities["supports_text_only_turn"]
    caller.append(np.concatenate([tone(0.8, rate=16_000), silence(3.2, 16_000)]))
    events = caller.until("response.done") + caller.sync()
    # Each of the 50 units is either listened to or spoken over, and the one that ends the turn is both.
    assert [len(of_type(events, kind)) for kind in ["response.listen", "response.speak"]] == [26, 1]
    assert len(audio_of(events)) // 2 == 25 * 1764

    caller.append(tone(0.4, rate=16_000))
    caller.append(silence(1.2, 16_000), force_listen=True)
    assert not of_type(caller.sync(), "response.created")
    caller.write("Hello?")
    assert "only live audio" in caller.next("error")["error"]["message"]
    caller.send("session.update", session={"tools": [WEATHER | {"name": f"tool{index}"} for index in range(6)]})
    assert "at most 5 tools" in caller.next("error")["error"]["message"]
    chat = {"model": "m", "messages": [{"role": "user", "content": "Hello?"}]}
    refusal = httpx.post(f"{puppet.http}/v1/chat/completions", json=chat, trust_env=False)
    assert refusal.status_code == 400 and "only live audio" in refusal.text


@pytest.mark.parametrize("dialect", ["ga", "beta"])
def test_a_cancel_makes_it_yield_and_the_next_turn_starts_afresh(puppet, call, dialect):
    caller = call(puppet, dialect=dialect, headers={"OpenAI-Beta": "realtime=v1"} if dialect == "beta" else None)
    caller.append(np.concatenate([tone(0.4), silence(0.6)]))
    caller.next("audio.delta")
    caller.send("response.cancel")
    assert statuses(caller.until("response.done")) == ["cancelled"]
    caller.append(silence(3))
    assert not of_type(caller.sync(), "response.created")
    caller.append(np.concatenate([tone(0.4), silence(3)]))
    assert text_of(caller.until("response.done")) == REPLY


def test_a_commit_is_transcribed_and_answered_and_a_request_always_gets_a_response(puppet, call):
    caller = call(puppet, session={"audio": {"input": {"turn_detection": None, "transcription": {}}}})
    caller.append(speech("france"))
    caller.send("input_audio_buffer.commit")
    caller.send("response.create")
    while REPLY not in text_of(caller.events) or caller.open_responses or not of_type(caller.events, "n.completed"):
        caller.receive()
    assert "France" in of_type(caller.events, "transcription.completed")[0]["transcript"]
    caller.send("response.create")
    events = caller.until("response.done")
    assert (statuses(events), text_of(events), audio_of(events)) == (["completed"], "", b"")


def test_a_call_of_no_declared_tool_is_an_error_and_the_conversation_goes_on(puppet, call):
    caller = call(puppet)
    caller.append(np.concatenate([silence(0.4), tone(0.16, 6000), silence(0.8), tone(0.4), silence(3)]))
    assert caller.next("error")["error"]["code"] == "nemotron_function_call_parse_error"
    assert text_of(caller.until("response.done")) == REPLY


def test_a_barge_in_drops_a_call_that_is_being_written_and_a_cancel_settles_a_request(puppet, call):
    caller = call(puppet, dialect="duplex", query="duplex=1&autostart=0", session={"tools": [WEATHER]})
    caller.append(np.concatenate([silence(0.4, 16_000), tone(0.16, 6000, 16_000)]))
    caller.sync()
    caller.send("barge_in")
    caller.append(silence(1, 16_000))
    assert not of_type(caller.sync(), "response.created")
    caller.send("response.create")
    caller.send("response.cancel")
    assert not audio_of(caller.until("response.done"))


def test_a_full_context_starts_afresh_and_a_full_server_refuses_at_once(checkpoint, start_server, call):
    tables = f'[thinker]\nmodel = "{checkpoint}"\ncontext_tokens = 128\nbatch = 2\n[session]\ninstructions = "Hi."'
    server = start_server(tables)
    first, second, third = (call(server) for _ in range(3))
    first.append(np.concatenate([silence(8.4), tone(0.4), silence(2), tone(0.4), silence(2.4)]))
    error = first.next("error")["error"]["message"]
    assert "context of 128 is full" in error and "starts afresh" in error and statuses(first.events) == ["failed"]
    assert text_of(first.until("response.done")) == REPLY

    second.update(instructions="word " * 100)
    second.append(silence(0.2))
    assert "half of the context" in second.next("error")["error"]["message"]
    with pytest.raises(ConnectionClosed):
        second.until("nothing")
    fourth = call(server)
    third.append(silence(0.2))
    third.sync()
    fourth.append(silence(0.2))
    assert "limit of 2 callers" in fourth.next("error")["error"]["message"]
    with pytest.raises((InvalidStatus, ConnectionClosed, AssertionError)):
        call(server).next("session.created")


def test_the_limit_of_callers_is_lowered_to_what_a_frames_time_allows(checkpoint, start_server):
    server = start_server(f'[thinker]\nmodel = "{checkpoint}"\n[server]\nmax_load = 0.01\nmax_talking = 0')
    assert 1 <= metrics(server)["talking_limit"] < 16


def test_talk_bench_load_and_eval_work_with_it(puppet, tmp_path):
    soundfile.write(tmp_path / "tone.wav", tone(0.8), RATE)
    assert REPLY in antiphon("talk", tmp_path / "tone.wav", "-o", tmp_path / "reply.wav", "--url", puppet.url)
    assert soundfile.info(tmp_path / "reply.wav").duration == pytest.approx(2)

    flags = ["--url", puppet.url, "--callers", 3, "--ramp", 0, "--seconds", 6, "-o", tmp_path / "load"]
    antiphon("bench", "load", SPEECH / "france.flac", *flags)
    [run] = json.loads((tmp_path / "load.json").read_text())["runs"]
    assert run["failed_turns"] == 0 and run["first_sound_ms"]["p90"] is not None, run

    desk = Desk(tmp_path)
    soundfile.write(tmp_path / "question.wav", tone(0.5), RATE)
    desk.generate(puppet.url)
    said, facts = (json.loads(next(desk.responses.glob(f"PR*/1{end}")).read_text()) for end in [".json", ".meta.json"])
    assert REPLY in json.dumps(said) and facts["frame_transport"] == "none"


def test_the_console_holds_a_turn_with_it(puppet, tmp_path):
    soundfile.write(tmp_path / "in.wav", np.concatenate([silence(2), speech("france"), silence(60)]), RATE, "PCM_16")
    with console(puppet, tmp_path / "in.wav") as page:
        expect(page.locator("#voice option").last).to_have_text("Aria")
        page.get_by_role("button", name="Start talking").click()
        expect(page.locator("li.assistant").last).to_contain_text(REPLY)


def converse(server, preset, samples, **options):
    """With vLLM-Omni's client. Gives the bytes and the words of the first response's first two seconds."""
    from vllm_omni.clients.duplex import DuplexClient

    config = importlib.import_module(f"vllm_omni.clients.{preset}").create_duplex_session_config(**options)

    async def run():
        async with asyncio.timeout(60), DuplexClient(server.url, model=preset, config=config) as client:
            responses, size = client.responses(), 0
            await client.stream_pcm(samples.astype("<f4").tobytes(), chunk_ms=80, realtime=False)
            while (response := await anext(responses)).decision == "listen":
                pass
            async for chunk in response.audio():
                if (size := size + len(chunk)) >= 2 * 2 * 22_050:
                    break
            return size, response.transcript

    return asyncio.run(run())


def test_vllm_omnis_client_holds_a_turn_with_it(puppet):
    samples = np.concatenate([tone(0.8, rate=16_000), silence(3.2, 16_000)])
    assert converse(puppet, "nemotron_voicechat", samples) == (2 * 25 * 1764, REPLY)


def test_personaplex_takes_a_voice_and_a_persona(start_server, call, tmp_path):
    folder = write_kyutai(tmp_path / "model", "personaplex")
    server = start_server(f'[thinker]\nmodel = "{folder}"\n[talker]\nnoise = 0.0\n[session]\ninstructions = ""')
    choices = [("NATF2.pt", ""), ("NATM0.pt", ""), ("NATF2.pt", "Be a cat."), ("NATF2", "")]
    said = [converse(server, "personaplex", turn("france"), voice=voice, persona=text)[1] for voice, text in choices]
    said = [text[:40] for text in said]
    assert len(set(said)) == 3 and said[0] == said[3], said
    caller = call(server)
    caller.send("session.update", session={"type": "realtime", "tools": [WEATHER]})
    assert "at most 0 tools" in caller.next("error")["error"]["message"]


def test_moshi_speaks_past_its_window_and_is_silent_after_a_cancel(start_server, call, tmp_path):
    caller = call(start_server(f'[thinker]\nmodel = "{write_kyutai(tmp_path / "model", "moshi")}"'))
    caller.append(np.tile(turn("france"), 2)[: 70 * 1920])
    events = caller.sync()
    assert len(audio_of(events)) // 2 >= 68 * 1920 and text_of(events)
    caller.send("response.cancel")
    assert statuses(caller.until("response.done")) == ["cancelled"]
    caller.append(silence(1.6))
    assert not of_type(caller.sync(), "response.created")


def test_kyutai_stt_hears_a_turn_as_it_is_spoken(start_server, call, tmp_path):
    server = start_server(f'[hearing]\nmodel = "{write_kyutai(tmp_path / "model", "stt")}"')
    caller = call(server, session={"audio": {"input": {"turn_detection": None, "transcription": {}}}})
    caller.append(speech("france"))
    frames, deadline = len(speech("france")) // 1920, time.monotonic() + 30
    while metrics(server)["batch_size_sum hearing"] < frames - 5:
        assert time.monotonic() < deadline, "it did not hear the turn before its commit"
        time.sleep(0.05)
    caller.send("input_audio_buffer.commit")
    caller.send("response.create", response={"max_output_tokens": 5})
    events = caller.until("response.done")
    assert of_type(events, "transcription.completed")[0]["transcript"] and audio_of(events)
    # No frame was heard twice.
    assert metrics(server)["batch_size_sum hearing"] < frames + 25


def test_damaged_checkpoints_are_refused_in_one_line(checkpoint, tmp_path):
    folder = write_kyutai(tmp_path / "personaplex", "personaplex")
    (folder / "voices.tgz").write_bytes((folder / "voices.tgz").read_bytes()[:600])
    shutil.copytree(checkpoint, tmp_path / "voicechat")
    thinker = tmp_path / "voicechat/thinker/config.json"
    thinker.write_text(thinker.read_text().replace("M-M*-", "M-E*-"))
    for model, cause in [(folder, "voices.tgz"), (tmp_path / "voicechat", "'E'")]:
        (tmp_path / "config.toml").write_text(f'{HEARING}thinker.model = "{model}"')
        assert (
            cause in antiphon("serve", "--port", 0, "--config", tmp_path / "config.toml", fails=True).splitlines()[-1]
        )


def test_a_checkpoint_with_mimi_and_no_config_is_taken_for_the_published_moshi(tmp_path):
    shutil.copy(FIXTURES / "moshi/mimi.safetensors", tmp_path / "tokenizer-e351c8d8-checkpoint125.safetensors")
    shutil.copy(FIXTURES / "moshi/pieces.model", tmp_path / "tokenizer_spm_32k_3.model")
    (tmp_path / "config.toml").write_text(f'{HEARING}thinker.model = "{tmp_path}"')
    assert "360 pieces, and the model 32000" in antiphon("pull", "--config", tmp_path / "config.toml", fails=True)


def test_its_own_transcriber_writes_the_callers_words(start_server, call):
    server = start_server(f'[thinker]\nmodel = "{FIXTURES / "voicechat"}"')
    caller = call(server, session={"audio": {"input": {"turn_detection": None, "transcription": {}}}})
    caller.append(speech("france"))
    caller.send("input_audio_buffer.commit")
    while not of_type(caller.events, "transcription.completed"):
        caller.receive()
    assert set(caller.events[-1]["transcript"]) <= set(" wp0123456") and metrics(server)["batch_size_sum hearing"] == 0


@pytest.mark.slow
def test_speech_survives_the_published_mimi(server, tmp_path):
    assert standin.unit_tests("models::mimi", None) == 1
    antiphon("bench", "codec", SPEECH / "france.flac", "--rounds", 1, "--output", tmp_path / "back.wav")
    heard = transcribe(server, pcm(soundfile.read(tmp_path / "back.wav")[0]))
    assert words(heard) == words("What is the capital of France?")


@pytest.mark.slow
@pytest.mark.parametrize("model", ["voicechat", "moshi"])
def test_on_cuda_the_models_agree_with_their_references_and_share_one_step(model):
    assert standin.unit_tests(f"models::{model}::tests::on_cuda", standin.driver()) == 1
