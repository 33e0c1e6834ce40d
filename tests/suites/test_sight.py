"""Images, live frames and standing requests in /v1/realtime, through the real socket and models."""

import base64
import re
import time
from urllib.parse import quote

import pytest
from caller import ROOT, audio_of, of_type, pcm, silence, text_of, transcribe, turn, words
from conftest import serving
from pictures import ASTRONAUT, CAT, COFFEE, DAMAGED, HUGE, TRUNCATED, encode, grey
from PIL import Image, ImageDraw, ImageFont

MANUAL = {"audio": {"input": {"turn_detection": None}}}
WRITTEN = {"output_modalities": ["text"]}


@pytest.fixture(scope="module")
def watcher():
    """Standing requests are tuned to the default thinker."""
    with serving(ROOT / "configs/default.toml") as running:
        yield running


def show(caller, data, role="user", **item):
    part = {"type": "input_image", "image_url": f"data:image/jpeg;base64,{data}"}
    caller.send("conversation.item.create", item={"type": "message", "role": role, "content": [part], **item})


def film(caller, data):
    caller.send("input_audio_buffer.append", audio=base64.b64encode(pcm(silence(0.1))).decode(), video_frames=[data])


def native(call, server):
    session = {"extra_body": {"auto_response": True, "report_settled": True}}
    return call(server, dialect="duplex", query="duplex=1", session=session)


def said_by_now(caller):
    caller.send("input_audio_buffer.commit")
    return [event["transcript"] for event in of_type(caller.until("input.settled"), "audio_transcript.done")]


def test_a_spoken_question_about_an_image_is_answered_aloud(server, call):
    caller = call()
    show(caller, encode(CAT))
    assert caller.next("item.done")["item"]["content"] == [{"type": "input_image"}]
    caller.append(turn("animal"))
    events = caller.until("response.done")
    assert "cat" in words(text_of(events)) and "cat" in words(transcribe(server, audio_of(events)))


def test_an_image_is_read_ahead_of_its_question_and_leaves_with_its_item(call):
    caller = call(session=MANUAL | WRITTEN)
    # Nothing tells a client that the image has been read, so the test waits longer each time.
    for wait in [4, 16, 60]:
        show(caller, encode(CAT), id="cat")
        time.sleep(wait)
        usage = caller.ask("What animal is this?", conversation="none")[-1]["response"]["usage"]
        caller.send("conversation.item.delete", item_id="cat")
        if usage["input_tokens"] - usage["input_token_details"]["cached_tokens"] < 20:
            break
    else:
        pytest.fail(f"the image was not in the cache: {usage}")
    assert caller.ask("Hello.")[-1]["response"]["usage"]["input_tokens"] < usage["input_tokens"] - 50


@pytest.mark.parametrize(("mode", "kind"), [("CMYK", "JPEG"), ("LA", "PNG")])
def test_a_word_is_read_from_a_rotated_file_of_an_unusual_kind(call, mode, kind):
    picture = Image.new("RGBA", (600, 400), (0, 0, 0, 0) if mode == "LA" else "white")
    ImageDraw.Draw(picture).text((300, 200), "LONDON", "black", ImageFont.load_default(110), anchor="mm")
    exif = Image.Exif()
    exif[0x0112] = 6
    caller = call(session=WRITTEN)
    show(caller, encode(picture.convert(mode).rotate(90, expand=True), kind, exif=exif, progressive=True))
    assert "london" in words(text_of(caller.ask("What word is written here?")))


def test_a_data_url_may_be_wrapped_escaped_unpadded_or_in_upper_case(call):
    caller, data = call(session=MANUAL | WRITTEN), encode(CAT)
    lines = re.findall(".{1,76}", data)
    for body in ["\n".join(lines), "\r\n".join(lines), " ".join(lines), quote(data, safe=""), data.rstrip("=")]:
        part = {"type": "input_image", "image_url": f"DATA:IMAGE/JPEG;BASE64,{body}"}
        caller.write("", item={"id": "cat", "content": [part]})
        assert caller.next("item.done")["item"]["content"] == [{"type": "input_image"}]
        caller.send("conversation.item.delete", item_id="cat")
    film(caller, "\n".join(lines))
    assert "cat" in words(text_of(caller.ask("What animal is this?")))


def test_bad_pictures_are_refused_by_cause_and_the_session_goes_on(call):
    caller = call(session=MANUAL | WRITTEN)
    causes = {TRUNCATED: "cut short", HUGE: "60000 by 60000", "aGVsbG8=": "neither", "!": "base64", DAMAGED: "damaged"}
    for send, code in [(show, "invalid_image"), (film, "invalid_video_frames")]:
        for data, cause in causes.items():
            send(caller, data)
            error = caller.next("error")["error"]
            assert error["code"] == code and cause in error["message"]
    show(caller, grey(0), role="assistant")
    caller.write("", item={"content": [{"type": "input_image", "image_url": "http://example.invalid/cat.png"}]})
    for fields in [{"video_frames": 3 * [grey(0)]}, {"video_frames": [grey(0)], "max_slice_nums": 2}]:
        caller.send("input_audio_buffer.append", audio="", **fields)
    assert [caller.next("error")["error"]["code"] for _ in range(4)] == 2 * ["invalid_image"] + 2 * [
        "invalid_video_frames"
    ]
    assert "paris" in words(text_of(caller.ask("What is the capital of France?")))


def test_a_flood_of_frames_is_answered_from_the_newest(call):
    caller = call(dialect="duplex", query="duplex=1&extensions=1", session={"modalities": ["text"]})
    others = [encode(COFFEE), encode(ASTRONAUT)]
    for data in 100 * others + [encode(CAT)]:
        film(caller, data)
    events = caller.ask("What is in this picture?")
    frames = events[-1]["antiphon_frames"]
    assert "cat" in text_of(events)
    assert (
        frames["received"] == 201 == frames["seen"] + frames["unchanged"] + frames["dropped"]
        and frames["dropped"] > 150
    )


def test_a_spoken_request_outlasts_other_scenes_and_talk_and_draws_one_remark(watcher, call):
    caller = native(call, watcher)
    film(caller, encode(COFFEE))
    caller.append(turn("watch_cat", 16_000))
    assert said_by_now(caller) == ["Okay, I will let you know."]
    film(caller, encode(ASTRONAUT))
    caller.append(turn("name", 16_000))
    assert said_by_now(caller) == []
    film(caller, encode(CAT))
    assert said_by_now(caller) == ["I see a cat."]
    assert audio_of(caller.events[-30:])


def test_a_word_is_listened_for_until_the_request_is_ended(watcher, call):
    caller = native(call, watcher)
    caller.write("Let me know whenever someone says Peter.")
    for name, said in [("thank_you", []), ("name", ["Someone said peter."]), ("name", ["Someone said peter."])]:
        # After the last remark has been played, so that this is no interruption.
        time.sleep(2 * len(said))
        caller.append(turn(name, 16_000))
        assert said_by_now(caller) == said
    caller.write("You can stop listening.")
    time.sleep(2)
    caller.append(turn("name", 16_000))
    assert "Someone said peter." not in said_by_now(caller)


def test_an_openai_session_speaks_first_on_request(watcher, call):
    caller = call(watcher, session={"speak_first": True} | WRITTEN)
    show(caller, encode(CAT))
    assert text_of(caller.ask("Tell me when the cat is gone.")) == "Okay, I will let you know."
    caller.send("response.create", response={"conversation": "none", "max_output_tokens": 1})
    caller.until("response.done")
    show(caller, encode(COFFEE))
    events = caller.until("response.done")
    assert text_of(events) == "The cat is gone." and events[-1]["response"]["metadata"] == {"antiphon": "remark"}


def test_the_thinker_reads_a_request_in_other_words_and_counts_what_it_is_about(watcher, call):
    def cats(count):
        picture = Image.new("RGB", (600, 400), "white")
        for place in range(count):
            picture.paste(Image.open(CAT).resize((280, 220)), (10 + 300 * place, 90))
        return encode(picture)

    caller = call(watcher, session={"speak_first": True} | WRITTEN)
    show(caller, cats(2))
    assert "let you know" not in text_of(caller.ask("My cat hides when it rains."))
    assert text_of(caller.ask("Flag it when a cat gets removed.")) == "Okay, I will let you know."
    caller.ask("What is this?")
    show(caller, cats(1))
    assert text_of(caller.until("response.done")) == "The cat is removed."


def test_narration_follows_the_picture_and_does_not_repeat_itself(watcher, call):
    caller = call(
        watcher, dialect="duplex", query="duplex=1&speak_first=1&extensions=1", session={"modalities": ["text"]}
    )
    caller.write("Describe what happens.")
    brighter = Image.open(CAT).point(lambda level: level + 20)
    for picture, expected in [(CAT, "cat"), (CAT, "^$"), (COFFEE, "coffee|espresso"), (brighter, "^$")]:
        film(caller, encode(picture))
        caller.send("input_audio_buffer.commit", is_speech=False)
        assert re.search(expected, text_of(caller.until("input.settled")))
