"""Transcripts with times, subtitles, streams, translations and long recordings, through the `openai` SDK."""

import io
import re
import subprocess
import tempfile
from pathlib import Path

import httpx
import numpy as np
import openai
import pytest
import soundfile
import soxr
import standin
from caller import silence, speech, words
from conftest import serving
from openai.types.audio import (
    Transcription,
    TranscriptionTextDeltaEvent,
    TranscriptionTextDoneEvent,
    TranscriptionVerbose,
    Translation,
    TranslationVerbose,
)
from test_http import converted, sdk
from test_neighbours import wait_until
from watching import dial, held, metrics

RATE = 16_000
RECOGNISERS = ["nvidia/parakeet-tdt-0.6b-v3", "openai/whisper-base"]
ONLY_HEARING = "[thinker]\nenabled = false\n[talker]\nenabled = false\n[sight]\nenabled = false\n"
LINES = {
    "france": "What is the capital of France?",
    "name": "Hello, my name is Peter.",
    "weather": "What is the weather in Paris?",
}
# The last is in a piece of its own.
PLACES = {"france": 1.5, "name": 7.25, "weather": 33.0}


@pytest.fixture(scope="module", params=RECOGNISERS)
def hearing(request, tmp_path_factory):
    config = tmp_path_factory.mktemp("times") / "config.toml"
    config.write_text(f'{ONLY_HEARING}[hearing]\nmodel = "{request.param}"\n')
    with serving(config) as running:
        yield running


def wav(samples):
    soundfile.write(file := io.BytesIO(), samples, RATE, format="WAV")
    return file.getvalue()


def placed(places, seconds):
    samples = silence(seconds, RATE)
    for name, start in places.items():
        said = speech(name, RATE)
        samples[int(start * RATE) :][: said.size] = said
    return wav(samples)


def span(name, places=PLACES):
    return places[name], places[name] + speech(name, RATE).size / RATE


def german():
    text = "Guten Tag, ich möchte heute Abend mit meiner Familie und meinen Freunden in die Stadt gehen."
    said = subprocess.check_output(["espeak-ng", "-v", "de", "-s", "140", "--stdout", text])
    return wav(0.6 * soxr.resample(*soundfile.read(io.BytesIO(said)), RATE))


def verbose(server, file, **options):
    create = sdk(server).audio.transcriptions.with_raw_response.create
    raw = create(model="whisper-1", file=file, response_format="verbose_json", **options)
    return TranscriptionVerbose.model_validate_json(raw.text, strict=True)


def test_segments_and_words_are_where_they_were_placed(hearing):
    heard = verbose(hearing, placed(PLACES, 36), timestamp_granularities=["word", "segment"])
    assert (heard.language, heard.duration, heard.usage.seconds) == ("en", 36, 36)
    assert [words(segment.text) for segment in heard.segments] == [words(line) for line in LINES.values()]
    assert "".join(segment.text for segment in heard.segments) == heard.text
    assert [word.word.lower() for word in heard.words] == words(heard.text)
    times = [time for word in heard.words for time in (word.start, word.end)]
    assert times == sorted(times) and all(word.start < word.end for word in heard.words)
    found = [(segment.start, segment.end) for segment in heard.segments]
    errors = np.abs(np.subtract(found, [span(name) for name in PLACES]))
    assert np.median(errors) <= 0.08 and errors.max() < 0.3, found
    for number, segment in enumerate(heard.segments):
        assert segment.id == number and segment.seek / 100 <= segment.start and len(segment.tokens) >= 5
        assert -1 < segment.avg_logprob < 0 <= segment.no_speech_prob < 0.2 and 0.5 < segment.compression_ratio < 2.4
    assert heard.segments[0].seek == 0 < heard.segments[2].seek


@pytest.mark.parametrize(("form", "head", "point"), [("srt", "", ","), ("vtt", "WEBVTT\n\n", ".")])
def test_subtitles_are_read_by_ffmpeg(hearing, form, head, point):
    places = {"france": 0.5, "name": 4.0}
    text = sdk(hearing).audio.transcriptions.create(model="m", file=placed(places, 7), response_format=form)
    assert re.match(rf"{head}(1\n)?00:00:00\{point}\d\d\d --> ", text), text
    read = converted("-f", {"vtt": "webvtt"}.get(form, form), "-i", "-", "-f", "ass", data=text.encode()).decode()
    cues = re.findall(r"Dialogue: 0,0:00:([\d.]+),0:00:([\d.]+),Default,,0,0,0,,(.*)", read)
    for (start, end, line), name in zip(cues, places, strict=True):
        assert words(line) == words(LINES[name])
        assert (float(start), float(end)) == pytest.approx(span(name, places), abs=0.3)


def test_silence_has_no_text_segments_or_cues(hearing):
    create, file = sdk(hearing).audio.transcriptions.create, wav(silence(40, RATE))
    heard = verbose(hearing, file, timestamp_granularities=["word"])
    assert (heard.text, heard.segments, heard.words, heard.duration) == ("", [], [], 40)
    assert [create(model="m", file=file, response_format=form) for form in ("srt", "vtt")] == ["", "WEBVTT\n\n"]
    assert list(create(model="m", file=file, stream=True))[-1].text == ""


def test_a_stream_gives_each_piece_as_it_is_heard_and_stops_when_the_client_leaves(hearing):
    create = sdk(hearing).audio.transcriptions.create
    *deltas, done = (event.to_dict() for event in create(model="m", file=placed(PLACES, 36), stream=True))
    texts = [TranscriptionTextDeltaEvent.model_validate(delta).delta for delta in deltas]
    assert len(texts) == 2 and "".join(texts) == TranscriptionTextDoneEvent.model_validate(done).text
    assert words(done["text"]) == words(" ".join(LINES.values())) and done["languages"] == [{"code": "en"}]

    def steps():
        return metrics(hearing)["step_seconds_count hearing"]

    before, often = steps(), np.append(speech("france", RATE), silence(19, RATE))
    with create(model="m", file=wav(np.tile(often, 60)), stream=True) as stream:
        assert "France" in next(stream).delta
        first = steps() - before
        assert metrics(hearing)["sessions"] == 1 and metrics(hearing)["jobs"] <= 4
    wait_until(lambda: not any(held(hearing).values()))
    assert steps() - before < 10 * first


def test_speech_is_translated_or_kept_in_a_listed_language(hearing):
    client, file = sdk(hearing), german()
    create = client.audio.translations.with_raw_response.create
    assert "family" in words(Translation.model_validate_json(create(model="whisper-1", file=file).text).text)
    raw = create(model="m", file=file, response_format="verbose_json")
    whole = TranslationVerbose.model_validate_json(raw.text, strict=True)
    assert whole.language == "english" and 0 <= whole.segments[0].start < whole.segments[-1].end <= whole.duration

    create = client.audio.transcriptions.with_raw_response.create
    heard = Transcription.model_validate_json(create(model="m", file=file, languages=["fr", "de-DE"]).text)
    assert "Familie" in heard.text and [language.code for language in heard.languages] == ["de"]


def test_keywords_guide_the_spelling(hearing):
    create, file = sdk(hearing).audio.transcriptions.create, wav(speech("name", RATE))
    assert "Peter" in create(model="m", file=file).text
    assert "Pieter" in create(model="m", file=file, keywords=["Antiphon", "Pieter"]).text


def test_an_hour_takes_no_more_memory_than_ten_minutes(hearing):
    def peak_mb(minutes):
        with tempfile.TemporaryFile() as file:
            with soundfile.SoundFile(file, "w", RATE, 1, "PCM_16", format="WAV") as writer:
                for _ in range(minutes):
                    writer.write(silence(60, RATE))
                writer.write(speech("france", RATE))
            file.seek(0)
            Path(f"/proc/{hearing.process.pid}/clear_refs").write_text("5")
            [segment] = verbose(hearing, ("long.wav", file)).segments
        assert words(segment.text) == words(LINES["france"]) and segment.start == pytest.approx(60 * minutes, abs=0.3)
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{hearing.process.pid}/status").read_text())[1]) / 1000

    # The hour's file is 115 MB, and its samples twice that.
    assert peak_mb(10) + 50 > peak_mb(60)


def test_whisper_times_words_on_a_gpu():
    assert standin.unit_tests("a_gpu_times_words", standin.driver()) == 1


def test_a_bad_form_is_a_400_that_names_its_cause(hearing):
    file = wav(speech("no", RATE))
    for fields, cause in [
        ({"timestamp_granularities": ["word"]}, "needs the response_format verbose_json"),
        ({"timestamp_granularities": ["letter"], "response_format": "verbose_json"}, "word and segment"),
        ({"languages": ["en", "xx"]}, "xx"),
        ({"keywords": 300 * ["a"]}, "256 fields"),
        ({"prompt": "a" * 20_000}, "16 KiB"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            sdk(hearing).audio.transcriptions.create(model="m", file=file, **fields)
    url, headers = f"{hearing.http}/v1/audio/translations", {"Content-Type": "multipart/form-data; boundary=b"}
    cut_short = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n' + file
    for body, cause in [(bytes(5 << 20), "4 MiB"), (cut_short, "incomplete"), (b"--b--", "there is none")]:
        assert cause in httpx.post(url, content=body, headers=headers, trust_env=False).json()["error"]["message"]


def test_limits_name_their_keys_and_an_upload_fails_properly_when_the_server_stops(start_server):
    limits = "max_upload_bytes = 9_000_000\nmax_upload_s = 270\nmax_message_bytes = 100_000\n"
    limits += "max_sessions = 1\npeer_timeout_s = 1\ndrain_s = 0\n"
    model = '[hearing]\nmodel = "openai/whisper-tiny.en"\nmin_window_s = 30'
    server = start_server(f"{ONLY_HEARING}[server]\n{limits}{model}", dies=True)
    client, url = sdk(server), f"{server.http}/v1/audio/transcriptions"
    long = ["-f", "lavfi", "-i", "anullsrc=r=8000:cl=mono", "-t", "280", "-compression_level", "0"]
    for file, cause in [
        (bytes(9_000_000), r"9000000 bytes .*server\.max_upload_bytes"),
        (converted(*long, "-f", "wav"), r"270 s .*server\.max_upload_s"),
        (converted(*long, "-f", "webm"), r"270 s .*server\.max_upload_s"),
    ]:
        with pytest.raises(openai.APIStatusError, match=f"413.*{cause}"):
            client.audio.transcriptions.create(model="m", file=file)
    head, kind = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n', "multipart/form-data; boundary=b"
    undeclared = httpx.post(
        url, content=iter([head, bytes(9_000_000)]), headers={"Content-Type": kind}, trust_env=False
    )
    assert undeclared.status_code == 413 and metrics(server)["step_seconds_count hearing"] == 0
    with dial(server) as stalled:
        stalled.sendall(b"POST /v1/audio/transcriptions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000000\r\n")
        stalled.sendall(f"Content-Type: {kind}\r\n\r\n".encode() + head + bytes(600_000))
        assert stalled.recv(12) == b"HTTP/1.1 408"
    with pytest.raises(openai.BadRequestError, match="cannot translate"):
        client.audio.translations.create(model="m", file=wav(speech("no", RATE)))
    wait_until(lambda: not any(held(server).values()))

    file = wav(np.tile(np.append(speech("france", RATE), silence(15, RATE)), 15))
    with client.audio.transcriptions.create(model="m", file=file, stream=True) as stream:
        with pytest.raises(openai.APIStatusError, match="503.*limit of 1 sessions"):
            client.audio.transcriptions.create(model="m", file=wav(speech("no", RATE)))
        server.process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
    assert server.process.wait(30) == 0
