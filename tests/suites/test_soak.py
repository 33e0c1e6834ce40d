"""An hour in one session, and ten thousand connections. Slow, so only `tests/run soak` runs it."""

import base64
import itertools
import time

import numpy as np
import pytest
from caller import RATE, of_type, pcm, silence, text_of, turn
from pictures import PHOTOS, encode
from PIL import Image
from watching import FOR_VANISHING, metrics, resident_mb, vanish, wait_until_idle

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]
CAPITALS = {"france": "Paris", "italy": "Rome", "japan": "Tokyo", "spain": "Madrid"}


def assert_level(readings, slack_mb):
    """The last half adds no more than the slack to what the first half reached."""
    print("resident MB:", *(f"{reading:.0f}" for reading in readings))
    half = len(readings) // 2
    assert max(readings[half:]) - max(readings[:half]) < slack_mb


def test_an_hour_of_audio_and_frames_in_one_session(start_server, call):
    # The thinker's cache becomes resident as history grows, so history has to reach its limit early.
    server = start_server("[session]\nspoken_history_tokens = 256")
    caller = call(server, query="extensions=1", dialect="extended", max_queue=None)
    photos = [Image.open(PHOTOS / name).convert("RGB") for name in ["chelsea.png", "coffee.png", "astronaut.png"]]
    noise, readings, right = np.random.default_rng(1), [], 0
    # A question every minute, over faint noise, and a frame that is never quite the last every second.
    for number, name in zip(range(60), itertools.cycle(CAPITALS)):
        question = turn(name)
        audio = np.concatenate([silence(60)[len(question) :], question]) + noise.normal(0, 0.001, 60 * RATE)
        for second, samples in enumerate(np.split(audio, 60)):
            picture = photos[number % 3].rotate(number + second / 10).resize((640, 480))
            packet = base64.b64encode(pcm(samples)).decode()
            caller.send("input_audio_buffer.append", audio=packet, video_frames=[encode(picture)])
        events = caller.until("response.done")
        response = events[-1]["response"]
        assert response["status"] != "failed" and of_type(events, "audio.delta")
        right += CAPITALS[name] in text_of(events)
        caller.send(
            "conversation.item.truncate", item_id=response["output"][0]["id"], content_index=0, audio_end_ms=99_000
        )
        caller.events.clear()
        readings += [resident_mb(server)] if number % 3 == 2 else []
    print(f"{right} of 60 answers were right; frames: {events[-1]['antiphon_frames']}")
    assert right > 50 and events[-1]["antiphon_frames"]["seen"] >= 60
    assert_level(readings, 8)
    caller.socket.close()
    wait_until_idle(server)


def test_ten_thousand_connections_dropped_at_random_points(start_server, call):
    server, readings = start_server(FOR_VANISHING), []
    for seed in range(10):
        reached = vanish(server, 1000, seed, at_once=16)
        assert len(reached) == 6 * 3, reached
        wait_until_idle(server)
        # An idle server trims its heap within a second.
        time.sleep(2)
        readings.append(resident_mb(server))
    assert_level(readings, 8)
    assert not any(value for name, value in metrics(server).items() if name.startswith("worker_restarts"))
    assert "Paris" in text_of(call(server).ask("What is the capital of France?"))
