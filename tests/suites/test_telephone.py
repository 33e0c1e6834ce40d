"""Taking turns on what real lines carry: faint speech, other voices, tones and short answers."""

import io
import subprocess
import time

import numpy as np
import pytest
import soundfile
import soxr
from caller import RATE, STORY, audio_of, ffmpeg, of_type, pcm, silence, speech, text_of, turn, words
from test_http import sdk

PROMPT = "A call to a dental clinic about a crown."
OFFER = "There is a table for two at seven o'clock. Shall I book it for you?"


@pytest.fixture(params=["g711", "pcm"])
def dial(request, call):
    """Opens a session whose `hear` sends sound down the line."""

    def connect(transcription=None, **detection):
        audio = {"turn_detection": {"type": "server_vad", **detection}, "transcription": transcription or {}}
        is_g711 = request.param == "g711"
        audio |= {"format": {"type": "audio/pcmu"}} if is_g711 else {}
        caller = call(session={"instructions": "", "max_output_tokens": 60, "audio": {"input": audio}})
        caller.hear = lambda sound: caller.append(
            ffmpeg(pcm(sound), ("s16le", RATE), ("mulaw", 8000)) if is_g711 else sound
        )
        return caller

    return connect


def hiss(seconds, decibels):
    return np.random.default_rng(0).normal(0, 10 ** (decibels / 20), int(seconds * RATE))


def beeps(pitches, on, off, seconds=6):
    time = np.arange(seconds * RATE) / RATE
    return sum(0.15 * np.sin(2 * np.pi * pitch * time) for pitch in pitches) * (time % (on + off) < on)


def tune():
    time = np.arange(RATE // 3) / RATE
    pitches = 220 * 2 ** (np.random.default_rng(2).integers(0, 15, 24) / 12)
    notes = [sum(np.sin(2 * np.pi * k * pitch * time) / k for k in range(1, 5)) for pitch in pitches]
    return 0.15 * np.concatenate([note * np.exp(-3 * time) * np.minimum(time / 0.01, 1) for note in notes])


def german(text):
    said = subprocess.check_output(["espeak-ng", "-v", "de", "-s", "140", "--stdout", text])
    return 0.6 * soxr.resample(*soundfile.read(io.BytesIO(said)), RATE)


SOUNDS = {
    "ringback": beeps([440, 480], 2, 4),
    "busy": beeps([480, 620], 0.5, 0.5),
    "european-dial-tone": beeps([425], 6, 0),
    "tune": tune(),
    "hiss": hiss(3, -40),
}


def transcripts(caller, count):
    while len(of_type(caller.events, "transcription.completed")) < count:
        caller.receive()
    return [event["transcript"] for event in of_type(caller.events, "transcription.completed")]


def test_yes_over_the_end_of_a_question_is_its_answer_and_earlier_it_is_not(dial):
    caller = dial()
    for _ in range(2):
        caller.write("Do you have a table?")
        caller.write(OFFER, item={"role": "assistant", "content": [{"type": "output_text", "text": OFFER}]})
    caller.write("Do you have a table?")
    caller.send("response.create")
    events, began = caller.until("audio.delta"), time.monotonic()
    events += caller.until("response.done")
    ends = began + len(audio_of(events)) / 2 / RATE
    assert text_of(events) == OFFER
    caller.hear(turn("yeah"))
    assert caller.sync() == []
    time.sleep(ends - time.monotonic() - 0.8)
    caller.hear(turn("yeah"))
    assert of_type(caller.until("response.done"), "committed")


@pytest.mark.parametrize("decibels", [-20, -30])
def test_a_question_over_another_voice_is_one_turn_that_ends_on_time(dial, decibels):
    caller, question = dial(create_response=False), speech("france")
    talk = [np.append(speech(name), silence(0.2)) for name in ["unfinished", "number", "name", "weather", "animal"]]
    sound = np.resize(np.concatenate(talk), 20 * RATE)
    sound *= 10 ** (decibels / 20) * question.std() / sound.std()
    sound[: question.size] += question
    caller.hear(np.append(sound, silence(1)))
    [stopped] = of_type(caller.sync(), "speech_stopped")
    assert stopped["audio_end_ms"] < question.size / 24 + 1500
    assert words(transcripts(caller, 1)[0]) == words("What is the capital of France?")


def test_faint_speech_over_hiss_ends_on_time(dial):
    caller, question = dial(create_response=False), speech("japan")
    caller.hear(np.append(question * 0.03 / np.abs(question).max(), silence(9))[: 9 * RATE] + hiss(9, -76))
    [stopped] = of_type(caller.sync(), "speech_stopped")
    assert stopped["audio_end_ms"] < question.size / 24 + 750 and "Japan" in transcripts(caller, 1)[0]


def test_tones_and_tunes_give_no_words_reply_or_interruption(dial):
    waiting, listening = dial({"prompt": PROMPT}), dial()
    events = listening.ask(STORY)
    for name, sound in SOUNDS.items():
        for caller in (listening, waiting):
            caller.hear(np.append(sound, silence(1)))
            assert caller.sync() == [], name
    assert listening.remembered(events[-1]["response"]["output"][0]["id"]) == text_of(events)
    waiting.hear(turn("italy"))
    assert "Rome" in text_of(waiting.until("response.done"))


@pytest.mark.parametrize("name", SOUNDS)
def test_a_prompt_never_comes_back_as_the_transcript(server, call, name):
    caller = call(session={"audio": {"input": {"turn_detection": None, "transcription": {"prompt": PROMPT}}}})
    caller.append(SOUNDS[name])
    caller.send("input_audio_buffer.commit")
    soundfile.write(file := io.BytesIO(), SOUNDS[name], RATE, format="wav")
    uploaded = sdk(server).audio.transcriptions.create(model="m", file=file.getvalue(), prompt=PROMPT)
    assert transcripts(caller, 1) == [uploaded.text] == [""]


def test_a_prompt_does_not_fill_the_silence_after_a_question(call):
    caller = call(session={"audio": {"input": {"turn_detection": None, "transcription": {"prompt": PROMPT}}}})
    caller.append(np.append(speech("france"), hiss(45, -40)))
    caller.send("input_audio_buffer.commit")
    assert words(transcripts(caller, 1)[0]) == words("What is the capital of France?")


def test_a_call_keeps_its_language_until_a_long_utterance_changes_it(dial):
    caller = dial(create_response=False)
    request = "Guten Tag, ich möchte heute Abend mit meiner Familie und meinen Freunden in die Stadt gehen."
    sounds = [speech("france"), german("Danke schön."), german(request)]
    for count, sound in enumerate(sounds, 1):
        caller.hear(np.append(sound, silence(1)))
        heard = transcripts(caller, count)
    assert heard[1] and "danke" not in words(heard[1]) and "möchte" in heard[2], heard
