"""Unmodified clients from PyPI, and the examples that use them, run as they stand."""

import asyncio
import contextlib
import logging
import os
import re
import subprocess
import sys
import time
from socket import create_server

import numpy as np
import pytest
import soundfile
from caller import PATIENCE, RATE, ROOT, ffmpeg, pcm, silence, speech, transcribe, turn, words
from test_cli import free_port
from test_deployment import wait_for
from websockets.sync.client import connect

EXAMPLES = ROOT / "examples"
LONG = "Describe in five long sentences what happens on a farm."


async def eventually(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


def packets(samples):
    data = pcm(samples)
    return [data[start : start + 960] for start in range(0, len(data), 960)]


@contextlib.contextmanager
def running(server, folder, *arguments):
    """Python, with the server's URL for the examples. Yields the process, and a reader of its output."""
    environment, log = os.environ | {"ANTIPHON_URL": server.url}, folder / "log"
    command = [sys.executable, *map(str, arguments)]
    with (
        log.open("w") as file,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=file, stderr=file) as process,
    ):
        try:
            yield process, log.read_text
        finally:
            process.kill()
            print(log.read_text())


def test_the_pipecat_example(server, tmp_path):
    from pipecat.frames.protobufs.frames_pb2 import Frame

    def until(kind):
        while not (frame := Frame.FromString(socket.recv(PATIENCE))).HasField(kind):
            pass
        return getattr(frame, kind)

    port = free_port()
    with running(server, tmp_path, EXAMPLES / "pipecat_bot.py", port) as (bot, log):
        wait_for(lambda: "Waiting for a caller" in log() or bot.poll() is not None)
        with connect(f"ws://127.0.0.1:{port}", max_queue=None) as socket:
            assert until("audio").sample_rate == RATE
            # With no word of a reply heard, its question would still stand beside the next.
            time.sleep(1)
            for country, capital in [("france", "Paris"), ("japan", "Tokyo")]:
                for packet in packets(turn(country, 16_000)):
                    frame = Frame(audio={"audio": packet, "sample_rate": 16_000, "num_channels": 1})
                    socket.send(frame.SerializeToString())
                until("interruption")
                until("audio")
                wait_for(lambda capital=capital: re.search(f"^assistant: .*{capital}", log(), re.MULTILINE))
        assert bot.wait(PATIENCE) == 0
    assert re.search(r"^assistant \(interrupted\).*^user: [^\n]*France", log(), re.MULTILINE | re.DOTALL)
    assert "ERROR" not in log()


def test_the_livekit_example(server, tmp_path):
    """This stands in for `lk agent console`, which trades sound and events with the agent's process over TCP."""
    from livekit.protocol.agent_pb.agent_session import AgentSessionMessage as Message

    def send(**fields):
        data = Message(**fields).SerializeToString()
        connection.sendall(len(data).to_bytes(4) + data)

    def until(kind):
        while True:
            size = int.from_bytes(stream.read(4))
            assert size, "the agent has gone"
            message = Message.FromString(stream.read(size))
            if (item := message.event.conversation_item_added.item).HasField("message"):
                history.append(item.message)
            sound.extend(message.audio_output.data)
            if message.HasField(kind):
                return

    history, sound = [], bytearray()
    with create_server(("127.0.0.1", 0)) as console:
        console.settimeout(PATIENCE)
        arguments = "console", EXAMPLES / "livekit_agent.py", f"--connect-addr=127.0.0.1:{console.getsockname()[1]}"
        with (
            running(server, tmp_path, "-m", "livekit.agents", *arguments) as (_, log),
            console.accept()[0] as connection,
            connection.makefile("rb") as stream,
        ):
            connection.settimeout(PATIENCE)
            until("audio_playback_flush")
            # LiveKit ignores the microphone for three seconds, while a caller's echo canceller settles.
            wait_for(lambda: "aec warmup expired" in log())
            for packet in packets(turn("france", 48_000)):
                layout = {"sample_rate": 48_000, "num_channels": 1, "samples_per_channel": len(packet) // 2}
                send(audio_input={"data": packet, **layout})
            until("audio_playback_clear")
            sound.clear()
            until("audio_output")
            until("audio_playback_flush")
            send(audio_playback_finished={})
            while "Paris" not in str(history[-1].content):
                until("event")
    assert [message.interrupted for message in history].count(True) == 1 and not history[-1].interrupted
    assert "France" in str(history[-2].content)
    # The only error that it may log is for a reply that ran out of tokens, as they soon do on this server.
    assert log().count("ERROR") == log().count("exception=RealtimeError('response incomplete: max_output_tokens')")
    assert "paris" in words(transcribe(server, ffmpeg(bytes(sound), ("s16le", 48_000), ("s16le", RATE))))


def test_the_agents_sdk_example(server, tmp_path):
    soundfile.write(tmp_path / "in.wav", speech("weather"), RATE)
    with running(server, tmp_path, EXAMPLES / "agents_sdk.py", "in.wav", "out.wav") as (agent, log):
        assert agent.wait(PATIENCE) == 0
    assert re.fullmatch(r"\[looking up Paris\]\n.*foggy.*\n", log())
    assert "foggy" in words(transcribe(server, pcm(soundfile.read(tmp_path / "out.wav")[0])))


@pytest.mark.parametrize("options", [{}, {"response_format": "wav"}, {"response_format": "pcm"}], ids=str)
def test_livekits_speech_plugin(server, options):
    from livekit.agents import APIConnectOptions
    from livekit.plugins.openai import TTS

    async def speak():
        async with TTS(api_key="unused", base_url=f"{server.http}/v1", **options) as voice:
            return await voice.synthesize("Two cats sleep.", conn_options=APIConnectOptions(max_retry=0)).collect()

    assert words(transcribe(server, bytes(asyncio.run(speak()).data)))[-2:] == ["cats", "sleep"]


def test_livekit(server, caplog):
    import aiohttp
    from livekit import rtc
    from livekit.plugins.openai.realtime import RealtimeModel

    async def read(generation):
        async for message in generation.message_stream:
            text = "".join([piece async for piece in message.text_stream])
            return message.message_id, text, sum([frame.duration async for frame in message.audio_stream])

    async def converse(http):
        model = RealtimeModel(api_key="unused", base_url=f"http://{server.address}/v1", http_session=http)
        session = model.session()
        seen = {
            name: []
            for name in ["generation_created", "input_speech_started", "input_audio_transcription_completed", "error"]
        }
        for name, events in seen.items():
            session.on(name, events.append)
        await session.update_instructions("You are a helpful voice assistant.")
        await session.update_tools([])
        context = session.chat_ctx.copy()
        context.add_message(role="user", content=LONG)
        await session.update_chat_ctx(context)
        # It finds this reply by the metadata that it sent.
        item_id, _, seconds = await read(await session.generate_reply())
        assert seconds > 3

        for count, (country, capital) in enumerate([("france", "Paris"), ("japan", "Tokyo")], start=1):
            for packet in packets(turn(country)):
                session.push_audio(rtc.AudioFrame(packet, RATE, 1, len(packet) // 2))
            await eventually(lambda count=count: len(seen["input_speech_started"]) == count)
            session.interrupt()
            session.truncate(message_id=item_id, modalities=["audio"], audio_end_ms=100_000)
            await eventually(lambda count=count: len(seen["generation_created"]) > count)
            item_id, text, _ = await read(seen["generation_created"][-1])
            assert capital in text
        assert "Japan" in seen["input_audio_transcription_completed"][-1].transcript and not seen["error"]
        await session.aclose()

    async def main():
        async with aiohttp.ClientSession() as http, asyncio.timeout(120):
            await converse(http)

    asyncio.run(main())
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR and "livekit" in record.name]


@pytest.mark.parametrize("preset", ["nemotron_voicechat", "minicpmo_4_5"])
def test_vllm_omni(server, preset):
    import importlib

    from vllm_omni.clients.duplex import DuplexClient

    options = {"ref_audio": "data:audio/wav;base64,AAAA"} if preset == "minicpmo_4_5" else {}
    config = importlib.import_module(f"vllm_omni.clients.{preset}").create_duplex_session_config(**options)

    def encode(samples):
        return samples.astype("<f4").tobytes() if config.input_audio.encoding == "pcm_f32le" else pcm(samples)

    async def spoken(responses):
        while (response := await anext(responses)).decision == "listen":
            pass
        return response

    async def converse():
        async with asyncio.timeout(120), DuplexClient(server.url, model=preset, config=config) as client:
            responses = client.responses()
            await client.stream_pcm(encode(turn("france", 16_000)), chunk_ms=80, realtime=False)
            first = await spoken(responses)
            assert sum([len(chunk) async for chunk in first.audio()]) > 20_000 and "Paris" in first.transcript
            await client.ack_playback(first.played_ms, response_id=first.response_id)

            # The client notices a lost socket by itself, and resumes.
            resumed = asyncio.create_task(client.wait_for("session.resumed", "connection.resumed", timeout_s=30))
            await asyncio.sleep(0)
            await client._ws.close()
            await resumed

            item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": LONG}]}
            await client.send({"type": "conversation.item.create", "item": item})
            await client.send({"type": "response.create", "response": {"instructions": ""}})
            second = await spoken(responses)
            await second.wait()
            await client.ack_playback(2000, response_id=second.response_id)
            cleared = asyncio.create_task(client.wait_for("output_audio_buffer.cleared", timeout_s=30))
            await asyncio.sleep(0)
            await client.send({"type": "barge_in"})
            assert (await cleared).response_id == second.response_id

            await client.stream_pcm(encode(np.append(silence(0.2, 16_000), speech("japan", 16_000))), realtime=False)
            await client.commit()
            third = await spoken(responses)
            await third.wait()
            assert "Tokyo" in third.transcript

    asyncio.run(converse())
