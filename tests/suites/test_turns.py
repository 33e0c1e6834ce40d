"""Interruption, hearing and speaking, through real models."""

import time

import numpy as np
import pytest
import soundfile
import soxr
from caller import (
    RATE,
    STORY,
    audio_of,
    ffmpeg,
    of_type,
    pcm,
    say,
    silence,
    speech,
    text_of,
    transcribe,
    turn,
    unpcm,
    words,
)

QUIET = {"type": "server_vad", "create_response": False}


def listening(turn_detection, **audio):
    return {"audio": {"input": {"turn_detection": turn_detection, "transcription": {}, **audio}}}


def cough(seed=0):
    time = np.arange(RATE // 3) / RATE
    noise = np.convolve(np.random.default_rng(seed).normal(0, 1, time.size), np.hanning(16), "same")
    return (0.12 * noise * np.exp(-9 * time)).astype(np.float32)


def telling_a_story(call):
    """A caller whose reply is complete, and has many seconds still to play."""
    caller = call(session={"instructions": "", "max_output_tokens": 60})
    events = caller.ask(STORY)
    assert len(audio_of(events)) > 2 * RATE * 8
    return caller, events, events[-1]["response"]["output"][0]["id"]


def test_speech_over_a_reply_that_is_being_written_stops_it_for_good(call):
    caller = call(session={"instructions": "", "max_output_tokens": 400})
    caller.write("Count from one to two hundred, in words.")
    caller.send("response.create")
    first = caller.next("audio.delta")["response_id"]
    caller.append(turn("france"))
    caller.until("speech_started")
    ending = caller.until("response.done")
    assert not of_type(ending, ".delta") and ending[-1]["response"]["id"] == first
    assert ending[-1]["response"]["status_details"] == {"type": "cancelled", "reason": "turn_detected"}
    assert "Paris" in text_of(caller.until("response.done"))


@pytest.mark.parametrize("name", ["interruption", "wait"])
def test_speech_after_response_done_cuts_history_at_the_playback_clock(call, name):
    caller, events, item_id = telling_a_story(call)
    time.sleep(1)
    caller.append(turn(name))
    caller.until("speech_started")
    heard, whole = caller.remembered(item_id), text_of(events)
    assert heard and whole.startswith(heard) and whole[len(heard)].isspace()


def test_a_truncation_cuts_at_the_word_and_one_past_the_end_is_clamped(server, call):
    caller, events, item_id = telling_a_story(call)
    caller.send("conversation.item.truncate", item_id=item_id, content_index=0, audio_end_ms=10**9)
    assert caller.receive()["audio_end_ms"] == pytest.approx(len(audio_of(events)) / 48, abs=2)
    assert caller.remembered(item_id) == text_of(events)
    caller.send("conversation.item.truncate", item_id=item_id, content_index=0, audio_end_ms=3000)
    remembered, played = words(caller.remembered(item_id)), words(transcribe(server, audio_of(events)[: 48 * 3000]))
    assert len(remembered) > 4 and abs(len(remembered) - len(played)) <= 1


@pytest.mark.parametrize("sound", ["backchannel", "cough", "echo"])
def test_what_is_no_interruption_neither_stops_the_reply_nor_is_answered(call, sound):
    caller, events, item_id = telling_a_story(call)
    sounds = {"backchannel": speech("yeah"), "cough": cough(), "echo": 0.4 * unpcm(audio_of(events))[: 5 * RATE]}
    caller.append(np.concatenate([silence(0.2), sounds[sound], silence(1.5)]))
    assert caller.sync() == [] and caller.remembered(item_id) == text_of(events)


def test_real_speech_over_our_echo_interrupts(call):
    caller, events, _ = telling_a_story(call)
    microphone, words_over = 0.3 * unpcm(audio_of(events))[: 5 * RATE], speech("interruption")
    microphone[2 * RATE :][: words_over.size] += words_over
    caller.append(microphone)
    assert 1500 < caller.next("speech_started")["audio_start_ms"] < 2500


def test_a_caller_who_resumes_before_the_reply_gets_one_answer_to_both_parts(call):
    caller = call(session={"output_modalities": ["text"]})
    caller.append(np.concatenate([turn("name"), turn("which_name")]), size=10**6)
    events = caller.until("response.done")
    assert len(of_type(events, "committed")) == 2 and "Peter" in text_of(events)
    assert not of_type(caller.sync(), "response.created")


def test_a_barge_in_before_the_first_word_gets_an_answer_to_the_correction(call):
    caller = call(session={})
    caller.append(turn("france"))
    caller.until("response.created")
    caller.append(turn("italy"), size=10**6)
    item_id = caller.next("response.done")["response"]["output"][0]["id"]
    # The server may have sent a word by now, but the caller has played none.
    caller.send("conversation.item.truncate", item_id=item_id, content_index=0, audio_end_ms=0)
    assert "Rome" in text_of(caller.until("response.done"))


def test_turns_are_the_same_at_any_pace_and_keep_their_padding(call):
    def turns(size, pace=0.0, padding=300):
        caller = call()
        caller.send("session.update", session={"type": "realtime", **listening(QUIET | {"prefix_padding_ms": padding})})
        audio = pcm(np.concatenate([silence(0.5), turn("france"), turn("japan")]))
        for start in range(0, len(audio), size):
            caller.append(audio[start : start + size], size)
            time.sleep(pace)
        heard = [caller.next("transcription.completed")["transcript"] for _ in range(2)]
        marks = of_type(caller.events, ("speech_started", "speech_stopped"))
        return [mark.get("audio_start_ms", mark.get("audio_end_ms")) for mark in marks], sorted(heard)

    marks, heard = turns(10**7)
    assert (marks, heard) == turns(4800, pace=0.1) == turns(202)
    assert [words(text) for text in heard] == [words(f"What is the capital of {name}") for name in ("France", "Japan")]
    assert 400 < marks[0] < 600 and turns(10**7, padding=0)[0][0] == marks[0] + 300


def test_a_short_no_on_the_telephone_is_a_turn_with_the_usual_wait(call):
    caller = call(session=listening(QUIET, format={"type": "audio/pcmu"}))
    caller.append(ffmpeg(pcm(turn("no")), ("s16le", RATE), ("mulaw", 8000)), size=160)
    assert caller.next("speech_stopped")["audio_end_ms"] < 300 + speech("no").size / 24 + 700
    assert words(caller.next("transcription.completed")["transcript"]) == ["no"]


@pytest.mark.parametrize(("name", "ends"), [("france", True), ("unfinished", False), ("number", False)])
def test_semantic_vad_ends_a_finished_sentence_early_and_waits_for_the_rest_of_another(call, name, ends):
    caller = call(session=listening(QUIET | {"type": "semantic_vad"}))
    caller.append(np.concatenate([speech(name), silence(0.48 if ends else 0.9)]))
    assert bool(of_type(caller.sync(), "committed")) == ends


def test_sound_without_words_gives_none_and_a_real_thank_you_passes(server, call):
    hiss = np.random.default_rng(0).normal(0, 0.01, 2 * RATE)
    for sound in (silence(2), hiss, np.concatenate([cough(1), cough(2), silence(0.5)])):
        assert transcribe(server, pcm(sound)) == ""
    caller = call(session=listening({"type": "server_vad"}))
    caller.append(np.concatenate([silence(0.5), cough(1), cough(2), silence(1), turn("thank_you")]))
    events = caller.until("response.done")
    assert words(" ".join(event["transcript"] for event in of_type(events, "transcription.completed")))[0] == "thank"
    assert len(of_type(events, "response.created")) == 1


def test_a_silent_caller_is_prompted(call):
    caller = call(session={"output_modalities": ["text"], **listening({"type": "server_vad", "idle_timeout_ms": 500})})
    caller.ask("Hello.")
    caller.append(np.concatenate([cough(), silence(1)]))
    caller.until("timeout_triggered")
    assert text_of(caller.until("response.done"))


@pytest.mark.parametrize("rate", [8000, 44_100])
def test_a_declared_rate_is_honoured_and_echoed(call, rate):
    caller = call(dialect=None)
    session = caller.update(type="realtime", **listening(QUIET, format={"type": "audio/pcm", "rate": rate}))
    assert session["audio"]["input"]["format"]["rate"] == rate
    caller.append(turn("japan", rate), size=334)
    assert "Japan" in caller.next("transcription.completed")["transcript"]


def test_output_in_chunks_equals_one_resampling_of_the_whole(call):
    def sound(rate):
        caller = call(dialect=None, session={"audio": {"output": {"format": {"type": "audio/pcm", "rate": rate}}}})
        return unpcm(audio_of(caller.ask("What is the capital of France?")))

    # Both are taken down to 6 kHz, where the two filters' passbands are flat.
    own, converted = soxr.resample(sound(22_050), 22_050, 6000), soxr.resample(sound(8000), 8000, 6000)
    length = min(own.size, converted.size)
    assert abs(own.size - converted.size) <= 1 and np.abs(own[:length] - converted[:length]).max() < 0.002


def test_a_manual_commit_after_the_automatic_one_makes_one_turn_and_one_reply(call):
    caller = call(session={})
    caller.append(turn("france"), size=10**6)
    caller.send("input_audio_buffer.commit")
    events = caller.until("response.done") + caller.sync()
    assert len(of_type(events, "committed")) == len(of_type(events, "response.created")) == 1
    assert "Rome" in text_of(caller.ask("What is the capital of Italy?"))


def test_speech_longer_than_whispers_window_is_heard_whole(server):
    names = ["france", "italy", "japan", "spain"] * 3
    heard = words(transcribe(server, pcm(np.concatenate([np.append(turn(name), silence(0.5)) for name in names]))))
    assert [word for word in heard if word in names] == names


def test_written_forms_are_spoken_as_words(start_server, tmp_path):
    # Whisper writes figures again, where Parakeet would write the words.
    server = start_server("")
    text = "The **total** is $3.50 🎉, and it is `98.6` degrees.\n\n| left | right |\n|---|---|\n"
    say(text, tmp_path / "said.wav")
    heard = transcribe(server, pcm(soxr.resample(*soundfile.read(tmp_path / "said.wav"), RATE)))
    assert words(heard) == words("The total is $3.50, and it is 98.6 degrees.")
