"""Spoken forms, in real speech that the recogniser reads back."""

import re

import pytest
from caller import transcribe
from test_http import sdk

DIGITS = "zero one two three four five six seven eight nine".split()


def digits_of(transcript):
    heard = re.findall(r"\d|[a-z]+", transcript.lower())
    return "".join(
        str(DIGITS.index(word)) if word in DIGITS else word for word in heard if word in DIGITS or word.isdigit()
    )


@pytest.mark.parametrize("voice", ["en_US-ljspeech-medium", "en_US-john-medium"])
def test_a_code_is_heard_as_its_digits_although_its_label_is_in_another_clause(server, voice):
    def speak(text):
        return sdk(server).audio.speech.create(model="m", voice=voice, input=text, response_format="pcm").content

    sound = speak("Your door code is: 735914.")
    assert digits_of(transcribe(server, sound)) == "735914"
    # A recogniser would write a quantity in the same digits, so the sound itself must be that of the digits' names.
    assert sound == speak("Your door code is: seven three five, nine one four.")


@pytest.mark.parametrize(
    ("written", "wanted"),
    [
        ("We are open Tue-Sat.", "tuesday to saturday"),
        ("Your visit is on 04-16-2027.", "april"),
        ("We are in Salem, OR 97301.", "oregon"),
        ("Write to sales_7@example.com.", "underscore"),
    ],
)
def test_days_dates_and_addresses_are_said_in_words(server, written, wanted):
    sound = sdk(server).audio.speech.create(model="m", voice="alloy", input=written, response_format="pcm").content
    assert wanted in transcribe(server, sound).lower()
