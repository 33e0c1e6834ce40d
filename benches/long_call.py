"""The time and memory of a MiniCPM-o unit at minute 60 of a video call, beside minute 10, under each window.

The model has a small one's depth and width, with random weights, and the published one's tokens for each picture. Each
unit is sent as soon as the one before it has been answered.
"""

import base64
import io
import json
import os
import tempfile
import time
from collections.abc import Callable, Generator
from contextlib import closing
from itertools import islice
from pathlib import Path
from statistics import mean

import gpu_models
from harness import SERVER, resident_mb, serving
from PIL import Image
from websockets.sync.client import connect

# Two minutes span several turns of the audio cache and of the basic window.
SPAN = 120


def call(port: int, window: str) -> Generator[float, None, None]:
    """Gives the ms that each unit takes."""
    picture = io.BytesIO()
    Image.effect_noise((320, 240), 64).save(picture, "JPEG")
    noise = bytes(byte * (index % 2 == 0) for index, byte in enumerate(os.urandom(32_000)))
    audio, frame = (base64.b64encode(data).decode() for data in [noise, picture.getvalue()])
    unit = json.dumps({"type": "input_audio_buffer.append", "audio": audio, "video_frames": [frame]})
    session = {"modalities": ["text"], "extra_body": {"auto_response": True, "sliding_window_mode": window}}
    with connect(f"ws://127.0.0.1:{port}/v1/duplex", max_size=None) as socket:
        socket.send(json.dumps({"type": "session.update", "session": session}))
        while True:
            began = time.perf_counter()
            socket.send(unit)
            # Commands are answered in order, so this is answered once the unit has been.
            socket.send(json.dumps({"type": "conversation.item.retrieve", "item_id": "none", "event_id": "unit"}))
            while (event := json.loads(socket.recv(60)))["type"] != "error":
                pass
            took = 1000 * (time.perf_counter() - began)
            if event["error"].get("event_id") != "unit":
                raise SystemExit(event["error"]["message"])
            if "server_event_seq" in event:
                socket.send(json.dumps({"type": "session.event_ack", "server_event_seq": event["server_event_seq"]}))
            yield took


def measure(command: Callable[[int], list[object]], window: str) -> None:
    """The machine's speed drifts, so two servers' calls reach minutes 10 and 60 together, and take turns."""
    with serving(command) as (port, pid), serving(command) as (other_port, _):
        with closing(call(port, window)) as old, closing(call(other_port, window)) as young:
            list(islice(old, 60 * 10))
            early_mb = resident_mb(pid)[0]
            list(islice(old, 60 * 40))
            late_ms, early_ms = map(
                mean, zip(*list(islice(zip(old, young, strict=True), 60 * 10))[-SPAN:], strict=True)
            )
            late_mb = resident_mb(pid)[0]
    for name, early, late in [("ms for a unit", early_ms, late_ms), ("MB resident", early_mb, late_mb)]:
        print(f"{window} window, {name}: {early:.1f} at minute 10, {late:.1f} at minute 60; ratio {late / early:.2f}")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.toml").write_text(gpu_models.minicpm(folder, True, {"query_num": 64}))
        flags: list[object] = ["--config", folder / "config.toml", "--random-weights"]
        for window in ["basic", "context"]:
            measure(lambda port: [SERVER, "serve", *flags, "--port", port], window)


if __name__ == "__main__":
    main()
