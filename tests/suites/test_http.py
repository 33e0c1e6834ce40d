"""The plain HTTP routes, through the `openai` SDK."""

import base64
import contextlib
import io
import itertools
import json
import os
import re
import signal
import struct
import subprocess
from pathlib import Path

import httpx
import openai
import pytest
import soundfile
from caller import SPEECH, STORY, transcribe, words
from calling import WEATHER
from openai.types.audio import Transcription, TranscriptionVerbose
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pictures import CAT, COFFEE, DAMAGED, HUGE, encode
from test_deployment import wait_for
from watching import dial, metrics, wait_until_idle

FRANCE = SPEECH / "france.flac"
QUESTION = "What is the capital of France?"
LONG_SPEECH = "A long day on the farm. " * 160


def sdk(server):
    return openai.OpenAI(api_key="unused", base_url=f"{server.http}/v1", max_retries=0)


@pytest.fixture
def client(server):
    return sdk(server)


def converted(*arguments, data=None):
    return subprocess.run(
        ["ffmpeg", "-v", "error", *arguments, "-"], input=data, capture_output=True, check=True
    ).stdout


def user(*content):
    return {
        "role": "user",
        "content": [{"type": "text", "text": part} if isinstance(part, str) else part for part in content],
    }


def image(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{data}"}}


def test_a_recording_is_transcribed_in_each_form_of_answer(client):
    create = client.audio.transcriptions.with_raw_response.create
    plain = Transcription.model_validate_json(create(model="whisper-1", file=FRANCE).text)
    assert words(plain.text) == words(QUESTION)
    assert create(model="m", file=FRANCE, response_format="text", language="en").text == plain.text + "\n"
    verbose = TranscriptionVerbose.model_validate_json(
        create(model="m", file=FRANCE, response_format="verbose_json").text
    )
    assert verbose.language == "en" and verbose.duration == pytest.approx(soundfile.info(FRANCE).duration, abs=0.01)
    delta, done = client.audio.transcriptions.create(model="m", file=FRANCE, stream=True)
    assert (delta.delta, done.text) == (plain.text, plain.text)


@pytest.mark.parametrize("form", ["mp3", "ogg", "webm", "wav"])
def test_an_upload_is_known_by_its_content(client, form):
    file = converted("-i", FRANCE, "-ac", "2", "-ar", "48000", "-f", form)
    assert words(client.audio.transcriptions.create(model="m", file=("../a.txt", file)).text) == words(QUESTION)


def vorbis_with_huge_codebooks(count):
    """Each stands for 131,072 vectors of 31 values. A field is a value and its bits."""
    book = [(0x564342, 24), (31, 16), (1 << 17, 24), (1, 1), (16, 5), (1 << 17, 18), (1, 4)]
    book += [(0x60100000, 32), (0x60100000, 32), (0, 5), (1, 1)]
    floor, residue, mapping, mode = [(0, 28), (1, 16), (0, 7), (4, 4)], (0, 112), (0, 50), (0, 47)
    packed = length = 0
    for value, bits in [(count - 1, 8), *count * book, *floor, residue, mapping, mode, (1, 1)]:
        packed, length = packed | value << length, length + bits

    def page(number, flags, *packets):
        lengths = b"".join(b"\xff" * (len(packet) // 255) + bytes([len(packet) % 255]) for packet in packets)
        head, tail = b"OggS\0" + struct.pack("<BqII", flags, 0, 1, number), bytes([len(lengths)]) + lengths
        check = 0
        for byte in head + bytes(4) + tail + b"".join(packets):
            check ^= byte << 24
            for _ in range(8):
                check = check << 1 ^ (0x104C11DB7 if check >> 31 else 0)
        return head + struct.pack("<I", check) + tail + b"".join(packets)

    setup = b"\5vorbis" + packed.to_bytes(-(-length // 8), "little")
    first = page(0, 2, b"\1vorbis" + struct.pack("<IBI12xBB", 0, 1, 16_000, 0x88, 1))
    return first + page(1, 0, b"\3vorbis" + bytes(8) + b"\1", setup) + page(2, 4, *20 * [bytes(2)])


def test_a_small_file_cannot_take_much_memory(server, client):
    def peak_mb():
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) / 1000

    before = peak_mb()
    with pytest.raises(openai.BadRequestError, match="Vorbis"):
        client.audio.transcriptions.create(model="m", file=vorbis_with_huge_codebooks(8))
    assert peak_mb() - before < 50


def test_a_chat_calls_a_tool_and_answers_from_its_result(client):
    tool = {"type": "function", "function": {key: value for key, value in WEATHER.items() if key != "type"}}
    chat = {"model": "m", "messages": [user("What is the weather in Paris?")], "tools": [tool], "max_tokens": 40}
    [choice] = client.chat.completions.create(**chat, tool_choice="required").choices
    [made] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (made.function.name, json.loads(made.function.arguments)) == ("get_weather", {"city": "Paris"})
    with client.chat.completions.stream(**chat, tool_choice="required") as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.arguments == made.function.arguments
    chat["messages"] += [choice.message, {"role": "tool", "tool_call_id": made.id, "content": "It is foggy in Paris."}]
    assert "foggy" in words(client.chat.completions.create(**chat).choices[0].message.content)


def test_a_chats_seed_top_p_and_penalties_shape_its_words(client):
    def write(prompt="Invent a story about a boat.", **options):
        reply = client.chat.completions.create(model="m", messages=[user(prompt)], max_tokens=24, **options)
        return reply.choices[0].message.content

    greedy = write()
    assert write(temperature=1.5, seed=-1) == write(temperature=1.5, seed=-1) != write(temperature=1.5, seed=2)
    assert write(temperature=1.5, top_p=0) == greedy
    assert len(set(words(write(frequency_penalty=-2, presence_penalty=-2)))) < len(set(words(greedy)))
    assert write(extra_body={"repetition_penalty": 3}) != greedy


def test_speech_comes_in_each_format_and_says_the_words(server, client):
    def speak(**options):
        return client.audio.speech.create(
            **{"model": "tts-1", "voice": "alloy", "input": "**Two** cats sleep."} | options
        )

    pcm = speak(response_format="pcm").content
    assert words(transcribe(server, pcm))[-2:] == ["cats", "sleep"]
    assert soundfile.read(io.BytesIO(speak(response_format="wav").content), dtype="int16")[0].tobytes() == pcm
    for options, kind in [
        ({}, "mp3"),
        *(({"response_format": f}, k) for f, k in [("opus", "ogg"), ("aac", "aac"), ("flac", "flac")]),
    ]:
        decoded = converted("-f", kind, "-i", "-", "-ar", "24000", "-f", "s16le", data=speak(**options).content)
        assert len(decoded) == pytest.approx(len(pcm), abs=8000)
    assert len(speak(response_format="pcm", speed=2).content) < 0.8 * len(pcm)
    assert speak(response_format="pcm", voice="john").content != pcm
    assert soundfile.info(io.BytesIO(speak(response_format="wav", input="🎉").content)).duration < 0.2


def speech_events(client, text, form):
    speech = {"model": "m", "voice": "alloy", "input": text, "response_format": form, "stream_format": "sse"}
    with client.audio.speech.with_streaming_response.create(**speech) as response:
        assert response.headers["content-type"] == "text/event-stream"
        yield from (json.loads(line.removeprefix("data: ")) for line in response.iter_lines() if line)


def children(server):
    statuses = Path("/proc").glob("[0-9]*/status")
    found = subprocess.run(["grep", "-lsx", f"PPid:\t{server.process.pid}", *statuses], capture_output=True, text=True)
    return [int(Path(status).parent.name) for status in found.stdout.split()]


@pytest.mark.parametrize("form", ["pcm", "wav", "mp3", "opus", "aac", "flac"])
def test_speech_in_events_is_the_same_sound_and_begins_before_it_is_all_made(server, client, form):
    def decoded(file):
        kind = {"opus": "ogg"}.get(form, form)
        return file if form == "pcm" else converted("-f", kind, "-i", "-", "-ar", "24000", "-f", "s16le", data=file)

    def sound(deltas):
        assert {delta["type"] for delta in deltas} == {"speech.audio.delta"}
        return decoded(b"".join(base64.b64decode(delta["audio"]) for delta in deltas))

    *deltas, done = speech_events(client, "Two cats sleep.", form)
    assert done == {"type": "speech.audio.done", "usage": {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}}
    whole = client.audio.speech.create(model="m", voice="alloy", input="Two cats sleep.", response_format=form)
    assert sound(deltas) == decoded(whole.content)
    assert 0 < len(sound(list(speech_events(client, "🎉", form))[:-1])) < 10_000

    completed = metrics(server)["responses_total completed"]
    with contextlib.closing(speech_events(client, LONG_SPEECH, form)) as events:
        assert sound(list(itertools.islice(events, 6)))
    wait_until_idle(server)
    assert metrics(server)["responses_total completed"] == completed
    wait_for(lambda: not children(server))


def test_speech_in_events_ends_with_an_error_if_its_encoder_dies(server, client):
    events = speech_events(client, LONG_SPEECH, "mp3")
    next(events)
    [encoder] = children(server)
    os.kill(encoder, signal.SIGKILL)
    assert "cannot write audio/mpeg" in list(events)[-1]["error"]["message"]
    wait_until_idle(server)


def test_a_chat_is_the_same_whole_and_streamed(client):
    messages = [
        {"role": "developer", "content": "Be brief."},
        user("Hello, my name is Peter."),
        {"role": "assistant", "content": "Hello."},
        {"role": "user", "content": "What is my name?"},
    ]
    raw = client.chat.completions.with_raw_response.create(model="any", messages=messages)
    whole = ChatCompletion.model_validate_json(raw.text)
    assert "Peter" in whole.choices[0].message.content and whole.choices[0].finish_reason == "stop"
    stream = client.chat.completions.create(
        model="m", messages=messages, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = (ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in stream)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "stop")
    assert len(chunks) > 3 and last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens


def test_a_chat_ends_at_its_limit_or_at_a_stop_sequence(client):
    long = client.chat.completions.create(model="m", messages=[user(STORY)], max_completion_tokens=12)
    text = long.choices[0].message.content
    assert (long.choices[0].finish_reason, long.usage.completion_tokens) == ("length", 12)
    stop = text[14:24]
    with client.chat.completions.stream(model="m", messages=[user(STORY)], stop=["never said", stop]) as stream:
        choice = stream.get_final_completion().choices[0]
    assert (choice.message.content, choice.finish_reason) == (text[: text.index(stop)], "stop")


def test_a_chat_sees_and_hears(client):
    def answer(*content):
        return client.chat.completions.create(model="m", messages=[user(*content)]).choices[0].message.content.lower()

    assert "cat" in answer("What animal is this?", image(encode(CAT)))
    wrapped = "DATA:IMAGE/JPEG;BASE64," + base64.encodebytes(base64.b64decode(encode(COFFEE))).decode()
    assert "coffee" in answer({"type": "image_url", "image_url": {"url": wrapped}}, "What is in the cup?")
    spoken = {"data": base64.encodebytes(converted("-i", FRANCE, "-f", "mp3")).decode(), "format": "mp3"}
    assert "paris" in answer({"type": "input_audio", "input_audio": spoken})


def test_a_chat_that_has_had_more_images_than_a_session_keeps_is_shown_the_newest(start_server):
    messages = [user(image(DAMAGED)), {"role": "assistant", "content": "Yes."}, user(image(encode(CAT)), "What is it?")]
    reply = sdk(start_server("[session]\nmax_images = 1")).chat.completions.create(model="m", messages=messages)
    assert "cat" in reply.choices[0].message.content


def test_a_bad_request_is_a_400_that_names_its_cause(server, client):
    chat = {"model": "m", "messages": [user("Hello.")]}
    speech, upload = {"model": "m", "voice": "alloy", "input": "Hello."}, {"model": "m", "file": FRANCE}
    for create, fields, cause in [
        (client.chat.completions.create, chat | {"messages": []}, "messages is missing"),
        (client.chat.completions.create, chat | {"messages": [{"role": "bard", "content": ""}]}, r"messages\[0\].role"),
        (client.chat.completions.create, chat | {"messages": [user(image(HUGE))]}, "60000 by 60000"),
        (client.chat.completions.create, chat | {"messages": [user(image(DAMAGED))], "stream": True}, "damaged"),
        (client.chat.completions.create, chat | {"messages": [user("word " * 20_000)]}, "do not fit"),
        (client.chat.completions.create, chat | {"n": 2}, "n is not supported"),
        (client.chat.completions.create, chat | {"response_format": {"type": "json_object"}}, "response_format"),
        (client.chat.completions.create, chat | {"temperature": 3}, "temperature"),
        (client.chat.completions.create, chat | {"top_p": 2}, "top_p"),
        (client.chat.completions.create, chat | {"seed": "one"}, "seed"),
        (client.chat.completions.create, chat | {"messages": [{"role": "tool", "tool_call_id": "x"}]}, "earlier"),
        (client.chat.completions.create, chat | {"max_tokens": 0}, "max_tokens"),
        (client.chat.completions.create, chat | {"stop": [""]}, "stop"),
        (client.audio.speech.create, speech | {"input": "a" * 4097}, "4096"),
        (client.audio.speech.create, speech | {"voice": "nobody"}, "en_US-john-medium"),
        (client.audio.speech.create, speech | {"speed": 9}, "speed"),
        (client.audio.speech.create, speech | {"response_format": "midi"}, "mp3, opus"),
        (client.audio.speech.create, speech | {"stream_format": "chunks"}, "audio, sse"),
        (client.audio.speech.create, speech | {"stream_format": "sse", "speed": 9}, "speed"),
        (client.audio.transcriptions.create, upload | {"file": b"words"}, "not a WAV"),
        (client.audio.transcriptions.create, upload | {"language": "xx"}, "xx"),
        (client.audio.transcriptions.create, upload | {"response_format": "diarized_json"}, "srt or vtt"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            create(**fields)
    for path, cause in [("audio/transcriptions", "multipart/form-data"), ("chat/completions", "not valid JSON")]:
        assert cause in httpx.post(f"{server.http}/v1/{path}", content="{", trust_env=False).json()["error"]["message"]


def test_limits_a_client_that_leaves_and_a_server_with_no_ffmpeg(start_server):
    settings = "[server]\nmax_message_bytes = 400_000\nmax_upload_bytes = 400_000\nmax_upload_s = 5\n"
    settings += "[session]\nmax_turn_s = 5\n[sight]\nenabled = false"
    server = start_server(settings, env=os.environ | {"PATH": ""})
    client = sdk(server)
    hour = converted("-f", "lavfi", "-i", "anullsrc=r=8000:cl=mono", "-t", "3600", "-frame_size", "65535", "-f", "flac")
    for file, status, cause in [
        (bytes(400_000), 413, "400000 bytes"),
        (hour, 413, "limit of 5 s"),
        (converted("-i", FRANCE, "-f", "webm"), 400, "need ffmpeg"),
    ]:
        with pytest.raises(openai.APIStatusError, match=cause) as refused:
            client.audio.transcriptions.create(model="m", file=file)
        assert refused.value.status_code == status
    recording = {"type": "input_audio", "input_audio": {"data": base64.b64encode(hour).decode(), "format": "wav"}}
    for part, cause in [("a" * 400_000, "400000 bytes"), (recording, "limit of 5 s")]:
        with pytest.raises(openai.APIStatusError, match=f"413.*{cause}"):
            client.chat.completions.create(model="m", messages=[user(part)])
    assert client.audio.speech.create(model="m", voice="alloy", input="Hello.").content.startswith(b"RIFF")
    with pytest.raises(openai.BadRequestError, match="ffmpeg"):
        client.audio.speech.create(model="m", voice="alloy", input="Hello.", response_format="mp3")
    with pytest.raises(openai.BadRequestError, match="ffmpeg.*ask for wav or pcm"):
        client.audio.speech.create(model="m", voice="alloy", input=STORY, stream_format="sse")

    body = json.dumps({"input": LONG_SPEECH, "response_format": "wav"})
    with dial(server) as connection:
        connection.sendall(
            f"POST /v1/audio/speech HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        while not metrics(server)["jobs"]:
            pass
    wait_until_idle(server)
    assert metrics(server)["responses_total completed"] == 2 and metrics(server)["step_seconds_count code2wav"] < 100
