"""The server at ten times the usual load and sizes, and past its limits. Start it with benches/run."""

import base64
import io
import json
import re
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median

import httpx
import numpy as np
import soundfile
from calls import load_command, url
from drawing import photo
from harness import ANTIPHON, CONFIG, PEERS, ROOT, THREADS, antiphon, resident_mb, serving
from PIL import Image
from sight import jpeg
from websockets.sync.client import connect

GOAL_MS, STALL_MS, SECONDS, RAMP = 2000, 250, 75, 15


def rank(values: list[float], percent: int) -> float:
    return float(np.percentile(values, percent, method="inverted_cdf"))


def overload() -> None:
    """Capacity is the limit that the server has measured for itself after half a minute of calls."""

    def refusal_ms(port: int) -> float | None:
        began = time.monotonic()
        with connect(url(port)) as caller:
            is_refused = json.loads(caller.recv()).get("error", {}).get("retryable")
            return 1000 * (time.monotonic() - began) if is_refused else None

    with serving(antiphon) as (port, _):
        subprocess.run(load_command(port, "usual", "--callers", 3, "--ramp", 5, "--seconds", 25), check=True)
        capacity = int(re.findall(r"talking_limit (\d+)", httpx.get(f"http://127.0.0.1:{port}/metrics").text)[0])
        flags, probes = ["--callers", 10 * capacity, "--ramp", RAMP, "--seconds", SECONDS], []
        with subprocess.Popen(load_command(port, "overload", *flags), stdout=subprocess.DEVNULL) as driver:
            while driver.poll() is None:
                time.sleep(0.5)
                probes.append(refusal_ms(port))
    turns = json.loads((PEERS / "overload.json").read_text(encoding="utf-8"))["runs"][0]["turns"]
    answered, failures = [t for t in turns if not t["failure"]], [t["failure"] for t in turns if t["failure"]]
    refusals, refused = [ms for ms in probes if ms is not None], sum("try again" in cause for cause in failures)
    print(f"capacity {capacity}; of {10 * capacity} callers, {len({turn['caller'] for turn in answered})} got in")
    # All who get in at first arrive within two seconds, and so ask at once.
    for name, some in [("in all", answered), ("after the ramp", [turn for turn in answered if turn["at_s"] >= RAMP])]:
        sounds, stalls = ([turn[key] for turn in some] for key in ["first_sound_ms", "longest_stall_ms"])
        print(f"{len(some)} answers {name}: first sound median {median(sounds):.0f} ms, p90 {rank(sounds, 90):.0f} ms")
        print(f"  longest stall p90 {rank(stalls, 90):.0f} ms; the goals are {GOAL_MS} and {STALL_MS} ms")
    print(f"{refused} retryable refusals, and {len(failures) - refused} other failures")
    print(f"from dialling to a refusal: median {median(refusals):.0f} ms, worst {max(refusals):.0f} ms")


def growth() -> None:
    def post(path: str, **options: object) -> httpx.Response:
        return client.post(f"http://127.0.0.1:{port}/v1/{path}", **options)

    def utterance(seconds: int) -> Callable[[], httpx.Response]:
        file = io.BytesIO()
        samples, own_rate = (speech, rate) if seconds < 600 else (np.zeros(1, np.int16), 8000)
        soundfile.write(file, np.resize(samples, seconds * own_rate), own_rate, format="FLAC")
        return partial(post, "audio/transcriptions", files={"file": file.getvalue()})

    def chat(messages: Sequence[object]) -> Callable[[], httpx.Response]:
        return partial(post, "chat/completions", content=json.dumps({"messages": messages, "max_tokens": 1}))

    def history(turns: int) -> Callable[[], httpx.Response]:
        roles = ["user", "assistant"]
        return chat([{"role": roles[n % 2], "content": sentences[n % len(sentences)]} for n in range(2 * turns - 1)])

    def image(picture: str) -> Callable[[], httpx.Response]:
        part = {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{picture}"}}
        return chat([{"role": "user", "content": [part]}])

    def cost(request: Callable[[], httpx.Response], status: int) -> tuple[float, float]:
        """The median time of three in ms, and how far memory's peak rose in MB."""
        Path(f"/proc/{pid}/clear_refs").write_text("5")
        before, times = resident_mb(pid)[0], []
        for _ in range(3):
            began, response = time.monotonic(), request()
            times.append(1000 * (time.monotonic() - began))
            if response.status_code != status:
                sys.exit(f"expected {status}: {response.text}")
        return median(times), resident_mb(pid)[1] - before

    sentences = (ROOT / "benches/sentences.txt").read_text(encoding="utf-8").splitlines()
    subprocess.run([ANTIPHON, "say", " ".join(sentences[:20]), "-o", PEERS / "long.wav"], check=True)
    speech, rate = soundfile.read(PEERS / "long.wav", dtype="int16")
    scene, huge = photo("coffee.png"), io.BytesIO()
    Image.new("1", (16_000, 16_000)).save(huge, "PNG")
    usual_and_tenfold = {
        "utterance, 5 s": (utterance(5), utterance(50)),
        "history, 8 turns": (history(8), history(80)),
        "image, 1280 by 720": (image(jpeg(scene.resize((1280, 720)))), image(jpeg(scene.resize((4048, 2277))))),
    }
    past_limits = {
        "three hours of audio": (utterance(3 * 3600), 413),
        "2000 turns": (history(2000), 413),
        "a message of 1 MB": (chat([{"role": "user", "content": "word " * 200_000}]), 400),
        "256 megapixels": (image(base64.b64encode(huge.getvalue()).decode()), 400),
        "a million JSON values": (chat(200_000 * [dict.fromkeys("abcde", 0)]), 413),
    }
    with httpx.Client(timeout=300) as client:
        for name, requests in usual_and_tenfold.items():
            with serving(antiphon) as (port, pid):
                (ms, mb), (more_ms, more_mb) = (cost(request, 200) for request in requests)
            print(f"{name}: {ms:.0f} ms and {mb:.0f} MB; ten times: {more_ms:.0f} ms and {mb + more_mb:.0f} MB")
        with serving(antiphon) as (port, pid):
            cap = 1024 * int(re.findall(r"VmData:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) + (256 << 20)
            resource.prlimit(pid, resource.RLIMIT_DATA, (cap, cap))
            for name, (request, status) in past_limits.items():
                print("{}: refused in {:.0f} ms and {:.0f} MB".format(name, *cost(request, status)))


if __name__ == "__main__":
    PEERS.mkdir(parents=True, exist_ok=True)
    CONFIG.write_text(f"compute.threads = {THREADS}\n")
    {"overload": overload, "growth": growth}[sys.argv[1]]()
