"""The default recogniser: Parakeet, with Whisper behind it."""

import io
import re
import subprocess

import numpy as np
import openai
import pytest
import soundfile
import soxr
from caller import RATE, ROOT, SPEECH, ffmpeg, pcm, silence, speech, words
from conftest import serving
from test_http import sdk

PARAKEET = '[hearing]\nmodel = "nvidia/parakeet-tdt-0.6b-v3"\n'


def espeak(voice, text):
    said = subprocess.check_output(["espeak-ng", "-v", voice, "-s", "140", "--stdout", text])
    return np.append(silence(0.3), 0.6 * soxr.resample(*soundfile.read(io.BytesIO(said)), RATE))


def upload(server, sound, **fields):
    soundfile.write(file := io.BytesIO(), sound, RATE, format="wav")
    create = sdk(server).audio.transcriptions.create
    return create(model="whisper-1", file=file.getvalue(), response_format="verbose_json", **fields)


def over_the_telephone(call, server, sound, **transcription):
    audio = {"format": {"type": "audio/pcmu"}, "turn_detection": None, "transcription": transcription}
    caller = call(server, session={"type": "transcription", "audio": {"input": audio}})
    caller.append(ffmpeg(pcm(np.concatenate([silence(0.3), sound, silence(0.1)])), ("s16le", RATE), ("mulaw", 8000)))
    caller.send("input_audio_buffer.commit")
    return caller.next("transcription.completed")["transcript"]


def said(server, text):
    sound = sdk(server).audio.speech.create(model="m", voice="john", input=text, response_format="pcm").content
    return np.frombuffer(sound, "<i2") / 32768


def test_a_number_is_heard_over_a_telephone_line(server, call):
    number = "five eight six, eight three four, four nine seven eight."
    assert words(over_the_telephone(call, server, said(server, number), model="whisper-1")) == words(number)


@pytest.mark.parametrize("text", ["One moment, please.", "Thank you very much.", "Hold on a second.", "I am not sure."])
def test_a_closely_trimmed_sentence_gains_no_word(server, text):
    sound = sdk(server).audio.speech.create(model="m", voice="ljspeech", input=text, response_format="pcm").content
    assert words(upload(server, np.frombuffer(sound, "<i2") / 32768).text) == words(text)


@pytest.mark.parametrize("hint", [{"keywords": ["Zyntrix"]}, {"prompt": "A call to Zyntrix, about an order."}])
def test_keywords_and_the_prompt_spell_a_name(server, call, hint):
    sound = said(server, "I would like to order the Zintrix Pro.")
    assert "Zyntrix" not in over_the_telephone(call, server, sound)
    assert words(over_the_telephone(call, server, sound, **hint)) == words("I would like to order the Zyntrix Pro.")


def test_a_lone_word_stays_in_the_calls_language(server, call):
    heard = [over_the_telephone(call, server, espeak("de", word), language="en") for word in ["nein", "drei", "sechs"]]
    assert all(heard) and not {"nein", "drei", "sechs"} & set(words(" ".join(heard))), heard
    assert re.fullmatch(
        "[^A-Za-z]*[\u0430-\u044f]+[^A-Za-z]*", over_the_telephone(call, server, speech("no"), languages=["ru"])
    )


def test_a_greeting_that_opens_a_call_keeps_its_language(server):
    assert words(upload(server, espeak("de", "Guten Morgen.")).text) == ["guten", "morgen"]


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("de", "Wie spät ist es jetzt in Berlin?"),
        ("de", "Wie viele Tage hat eine Woche?"),
        ("es", "¿Cuál es la capital de Francia?"),
        ("ru", "Какая сегодня погода в Москве?"),
    ],
)
def test_parakeets_own_languages_are_heard_and_named(server, language, text):
    heard = upload(server, espeak(language, text))
    assert (heard.language, heard.text) == (language, text)


def test_whisper_hears_the_languages_that_parakeet_lacks(server):
    sound = soxr.resample(*soundfile.read(ROOT / "tests/fixtures/mandarin.flac"), RATE)
    for fields in [{}, {"language": "zh"}, {"extra_body": {"languages": ["en", "zh"]}}]:
        heard = upload(server, sound, **fields)
        assert heard.language == "zh" and "上海" in heard.text, heard
    assert "上海" in upload(server, np.append(silence(6), sound)).text
    assert re.search("[\u3040-\u9fff]", upload(server, speech("france"), language="ja").text)


def test_with_no_fallback_only_parakeets_work_is_taken(start_server):
    server = start_server(PARAKEET + 'fallback_model = ""\n[thinker]\nenabled = false')
    assert upload(server, speech("france")).text == "What is the capital of France?"
    with pytest.raises(openai.BadRequestError, match="language"):
        upload(server, speech("france"), language="ja")
    with pytest.raises(openai.BadRequestError, match="fallback_model"):
        sdk(server).audio.translations.create(model="m", file=SPEECH / "france.flac")


def test_the_whisper_config_hears(tmp_path):
    (config := tmp_path / "config.toml").write_text(
        "thinker.enabled = false\n" + (ROOT / "configs/whisper.toml").read_text()
    )
    with serving(config) as server:
        assert upload(server, speech("france")).text == "What is the capital of France?"
