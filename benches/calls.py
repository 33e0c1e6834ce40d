"""Whole conversations through the socket: how soon, how many, and for how long."""

import base64
import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import soundfile
import soxr
from harness import ANTIPHON, LLAMA, PEERS, ROOT, THREADS, antiphon, cpu_seconds, output, report, resident_mb, serving
from sight import send, wait
from websockets.sync.client import ClientConnection, connect

QUESTIONS = ["Explain how rain is formed.", "Why do cats purr?", "Tell me about the moon.", "How is cheese made?"]


def url(port: int) -> str:
    return f"ws://127.0.0.1:{port}/v1/realtime"


@contextlib.contextmanager
def baseline() -> Iterator[int]:
    # With its cache of whole prompts off, since the rounds repeat their questions. It still reuses the last.
    flags = ["-m", PEERS / "thinker.gguf", "-t", THREADS, "-c", 4096, "-np", 1, "--cache-ram", 0]
    with (
        serving(lambda port: [LLAMA / "llama-server", *flags, "--port", port]) as (llama, _),
        serving(lambda port: [sys.executable, ROOT / "benches/baseline.py", port, f"http://127.0.0.1:{llama}"]) as (
            port,
            _,
        ),
    ):
        first_sound(port, "commit", 1)
        yield port


def first_sound(port: int, detection: str, turns: int = 10) -> float:
    flags = ["--url", url(port), "--detection", detection, "--turns", turns, "--json"]
    sounds = output(ANTIPHON, "bench", "latency", *flags)["first_sound_ms"]
    if sounds["count"] != turns:
        sys.exit(f"some replies from {url(port)} had no sound")
    return sounds["median"]


def latency() -> None:
    pairs: dict[str, list[tuple[float, float]]] = {"server_vad": [], "semantic_vad": [], "commit": []}
    with baseline() as theirs, serving(antiphon) as (ours, pid):
        for _ in range(3):
            # The baseline has only the one detector.
            by_silence, detected = first_sound(ours, "server_vad"), first_sound(theirs, "server_vad")
            pairs["server_vad"].append((by_silence, detected))
            pairs["semantic_vad"].append((first_sound(ours, "semantic_vad"), detected))
            pairs["commit"].append((first_sound(ours, "commit"), first_sound(theirs, "commit")))
        for detection, rounds in pairs.items():
            report(f"to first sound with {detection}, ms", "baseline", rounds)
        now, peak = resident_mb(pid)
        print(f"Antiphon's resident memory: {now:.0f} MB, and {peak:.0f} MB at most")


def load_command(port: int, name: str, *flags: object) -> list[str]:
    return list(map(str, [ANTIPHON, "bench", "load", "--url", url(port), "--output", PEERS / name, *flags]))


def run_load(port: int, name: str, *flags: object) -> Any:
    print(f"{name}:", flush=True)
    subprocess.run(load_command(port, name, *flags), check=True)
    return json.loads((PEERS / f"{name}.json").read_text(encoding="utf-8"))


def load(*flags: object) -> None:
    """The goal is the baseline's median for one caller. It is measured again afterwards, to show any drift."""

    def alone() -> int:
        run = run_load(theirs, "baseline", "--callers", 1, "--ramp", 0, "--seconds", 75, "--goal-ms", 20_000)["runs"][0]
        return round(run["first_sound_ms"]["median"])

    with baseline() as theirs, serving(antiphon) as (ours, _):
        run_load(ours, "antiphon", "--goal-ms", alone(), *flags)
        alone()


def turns(*flags: object) -> None:
    with serving(antiphon) as (port, _):
        command = [ANTIPHON, "bench", "turns", "--url", url(port), "--seed", 3, "--callers", 3, *flags]
        subprocess.run(list(map(str, command)), check=True)


def scripted() -> None:
    """The scenarios that were not used in tuning the planner."""
    files = [ROOT / f"scenarios/{name}.json" for name in ("campsite", "event-tickets", "veterinary-practice")]
    with serving(antiphon) as (port, _):
        subprocess.run([ANTIPHON, "eval", "calls", *files, "--typed", "--concurrency", "4", "--url", url(port)])


def idle(listeners: int = 200) -> None:
    with serving(antiphon) as (port, pid):
        before = resident_mb(pid)[0]
        flags = ["--callers", 0, "--listeners", listeners, "--ramp", 5, "--seconds", 35]
        with subprocess.Popen(load_command(port, "idle", *flags)) as driver:
            time.sleep(15)
            used = cpu_seconds(pid)
            time.sleep(20)
            cores, grown = (cpu_seconds(pid) - used) / 20, resident_mb(pid)[0] - before
    if driver.returncode or json.loads((PEERS / "idle.json").read_text(encoding="utf-8"))["runs"][0]["failures"]:
        sys.exit("not every listener stayed")
    print(f"{listeners} listeners: {cores:.2f} cores, and {grown / listeners:.2f} MB each")


def long() -> None:
    """Turns 91 to 110 of one session, each beside turn 2 of a new one with the same question."""

    def spoken(text: str) -> str:
        subprocess.run([ANTIPHON, "say", text, "-o", PEERS / "question.wav"], check=True)
        samples = soxr.resample(*soundfile.read(PEERS / "question.wav"), 24_000).clip(-1, 1)
        return base64.b64encode((samples * 32767).astype("<i2").tobytes()).decode()

    def dial(port: int) -> ClientConnection:
        caller = connect(f"{url(port)}?extensions=1", max_size=None)
        session = {"type": "realtime", "max_output_tokens": 24, "audio": {"input": {"turn_detection": None}}}
        send(caller, "session.update", session=session)
        return caller

    def ask(caller: ClientConnection, turn: int) -> float:
        send(caller, "input_audio_buffer.append", audio=questions[turn % len(questions)])
        send(caller, "input_audio_buffer.commit")
        send(caller, "response.create")
        done = wait(caller, "response.done")
        response = done["response"]
        # The whole answer counts as heard.
        send(
            caller,
            "conversation.item.truncate",
            item_id=response["output"][0]["id"],
            content_index=0,
            audio_end_ms=99_000,
        )
        tokens.append(response["usage"]["input_tokens"])
        return done["antiphon_latency_ms"]["first_audio"]

    questions, pairs = list(map(spoken, QUESTIONS)), []
    tokens: list[int] = []
    with serving(antiphon) as (port, _), dial(port) as old:
        for turn in range(1, 91):
            ask(old, turn)
        for turn in range(91, 111):
            with dial(port) as new:
                ask(new, turn + 1)
                # Less than an answer takes to hear.
                time.sleep(3)
                second = ask(new, turn)
            pairs.append((ask(old, turn), second))
    report("commit to first audio near turn 100, ms", "turn 2", pairs)
    print(f"the slowest took {max(pairs)[0]:.0f} ms, and the longest prompt had {max(tokens)} tokens")
