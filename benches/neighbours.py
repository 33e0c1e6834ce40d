"""What one client can cost the others. Start it with benches/run, and name a row to run only that."""

import base64
import contextlib
import io
import itertools
import json
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from statistics import median
from types import SimpleNamespace

import httpx
import numpy as np
import soundfile
import soxr
from caller import RATE, pcm, speech
from calls import url
from floods import Flooder, long_append, noise, tiny_appends
from harness import CONFIG, PEERS, ROOT, SERVER, THREADS, antiphon, serving
from sight import send, wait
from watching import frame, metrics
from websockets.sync.client import ClientConnection, connect

SENTENCES = (ROOT / "benches/sentences.txt").read_text(encoding="utf-8").splitlines()
QUESTIONS = [base64.b64encode(pcm(speech(name))).decode() for name in ["france", "italy", "japan", "spain"]]
LIFTED = "server.max_talking = 256"
PROMPTING_S, OVERLOAD_S, OVERLOAD_CALLERS = 15, 20, 40
# A response that has said nothing for this long is taken to hang.
PATIENCE_S = 300


@contextlib.contextmanager
def started(settings: str = "") -> Iterator[SimpleNamespace]:
    CONFIG.write_text(f"compute.threads = {THREADS}\n{settings}\n")
    with serving(antiphon) as (port, _):
        yield SimpleNamespace(port=port, address=f"127.0.0.1:{port}", http=f"http://127.0.0.1:{port}")


def dial(server: SimpleNamespace, **session: object) -> ClientConnection:
    caller = connect(url(server.port), max_size=None, max_queue=None, ping_interval=None)
    hearing: object = {"input": {"turn_detection": None, "transcription": {}}}
    send(caller, "session.update", session={"type": "realtime", "max_output_tokens": 16, "audio": hearing} | session)
    wait(caller, "session.updated")
    return caller


def narration(seconds: int) -> np.ndarray:
    subprocess.run([SERVER, "say", " ".join(SENTENCES[:10]), "-o", PEERS / "narration.wav"], check=True)
    return np.resize(soxr.resample(*soundfile.read(PEERS / "narration.wav"), RATE), seconds * RATE)


def ask(caller: ClientConnection, turn: int) -> float:
    """Gives the time of the commit."""
    send(caller, "input_audio_buffer.append", audio=QUESTIONS[turn % len(QUESTIONS)])
    committed = time.monotonic()
    send(caller, "input_audio_buffer.commit")
    send(caller, "response.create")
    return committed


def first_sounds(caller: ClientConnection, goes_on: Callable[[int], bool]) -> list[float]:
    """From commit to first sound, in ms, for each of a caller's turns."""
    waits: list[float] = []
    while not waits or goes_on(len(waits)):
        committed = ask(caller, len(waits))
        wait(caller, "response.output_audio.delta")
        waits.append(1000 * (time.monotonic() - committed))
        wait(caller, "response.done")
        time.sleep(1)
    return waits


def beside(name: str, server: SimpleNamespace, jobs: list[Callable[[], str]]) -> None:
    """A caller's turns alone, and then for as long as these jobs last. Each job gives its transcript."""
    with dial(server) as caller, ThreadPoolExecutor(len(jobs)) as pool:
        alone = median(first_sounds(caller, lambda turns: turns < 5)[1:])
        began = time.monotonic()
        running: list[Future[str]] = [pool.submit(job) for job in jobs]
        time.sleep(1)
        during = first_sounds(caller, lambda _: not all(job.done() for job in running))
    finished = sum(job.exception() is None and bool(job.result()) for job in running)
    print(f"{name}: {finished} of {len(jobs)} finished within {time.monotonic() - began:.0f} s")
    print(f"  commit to first sound alone: median {alone:.0f} ms")
    middle, worst = median(during), max(during)
    print(f"  in {len(during)} turns meanwhile: median {middle:.0f} ms ({middle / alone:.2f}x),", end=" ")
    print(f"worst {worst:.0f} ms ({worst / alone:.2f}x); the goal is under 1.5x")


def uploads() -> None:
    def upload() -> str:
        response = httpx.post(f"{server.http}/v1/audio/transcriptions", files={"file": file.getvalue()}, timeout=600)
        return str(response.raise_for_status().json()["text"])

    file = io.BytesIO()
    soundfile.write(file, narration(120), RATE, format="WAV")
    with started(LIFTED) as server:
        beside("eight uploads of 120 s", server, 8 * [upload])


def recordings() -> None:
    def transcribe() -> str:
        with dial(server) as client:
            client.send(message)
            heard = [wait(client, "conversation.item.input_audio_transcription.completed") for _ in range(16)]
        return " ".join(event["transcript"] for event in heard).strip()

    part = {"type": "input_audio", "audio": base64.b64encode(pcm(narration(14))).decode()}
    item = {"type": "message", "role": "user", "content": 16 * [part]}
    message = json.dumps({"type": "conversation.item.create", "item": item})
    with started(LIFTED) as server:
        beside("one item of 16 recordings of 14 s", server, [transcribe])


def limit() -> None:
    def over_http(prompts: Iterator[str]) -> Iterator[int]:
        for prompt in prompts:
            chat = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 2}
            response = httpx.post(f"{server.http}/v1/chat/completions", json=chat, timeout=600)
            yield response.raise_for_status().json()["usage"]["prompt_tokens"]

    def over_a_socket(prompts: Iterator[str]) -> Iterator[int]:
        with dial(server, output_modalities=["text"], max_output_tokens=2) as client:
            for prompt in prompts:
                item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": prompt}]}
                send(client, "response.create", response={"input": [item]})
                yield wait(client, "response.done")["response"]["usage"]["input_tokens"]

    def prompts() -> Iterator[str]:
        """Each begins differently, so that none is in the cache."""
        until = time.monotonic() + PROMPTING_S
        while (now := time.monotonic()) < until:
            yield f"At {now}: " + " ".join(3 * SENTENCES)

    for name, client in [("HTTP", over_http), ("a socket", over_a_socket)]:
        with started() as server:
            before = metrics(server)["talking_limit"]
            tokens = list(client(prompts()))
            after = metrics(server)["talking_limit"]
        print(f"{len(tokens)} prompts of {tokens[0]} tokens over {name}:", end=" ")
        print(f"talking_limit {before:.0f} before and {after:.0f} after; the goal is within a fifth")


def delays() -> None:
    def round_trip_ms(neighbour: ClientConnection) -> float:
        began = time.monotonic()
        send(neighbour, "input_audio_buffer.clear")
        wait(neighbour, "input_audio_buffer.cleared")
        return 1000 * (time.monotonic() - began)

    recording = {"type": "message", "role": "user", "content": [{"type": "input_audio", **noise(299 * 32_000, 32_000)}]}
    scripts = {
        "no flood": b"",
        "an append of 299 s": long_append(),
        "the same, and then a cancel": long_append() + frame("input.cancel"),
        "tiny appends at two rates": tiny_appends(1000 * [44_101, 191_999]),
        "tiny appends at 2000 rates": tiny_appends(range(190_000, 192_000)),
        "an item of 299 s": frame("conversation.item.create", item=recording),
    }
    with started(LIFTED) as server, contextlib.ExitStack() as stack:
        # Connections are dealt out in turn to a thread for each core, so one of these shares the flooder's.
        neighbours = [stack.enter_context(dial(server)) for _ in os.sched_getaffinity(0)]
        for name, script in scripts.items():
            times: list[float] = []
            flooder, least = Flooder(server), time.monotonic() + 1
            flooding = flooder.start(script)
            while flooding.is_alive() or time.monotonic() < least:
                times += map(round_trip_ms, neighbours)
                time.sleep(0.002)
            flooder.close()
            print(f"an idle neighbour beside {name}: worst {max(times):.0f} ms of {len(times)} round trips", end="")
            print(f", median {median(times):.1f} ms; the goal is under 50 ms")


def overload() -> None:
    def converse(caller: ClientConnection) -> list[tuple[str, float]]:
        """How each turn ended, and how many seconds after its commit."""
        endings: list[tuple[str, float]] = []
        while time.monotonic() < until:
            committed, ending = ask(caller, len(endings)), None
            try:
                while ending is None:
                    event = json.loads(caller.recv(PATIENCE_S))
                    ending = event["response"]["status"] if event["type"] == "response.done" else None
            except TimeoutError:
                ending = "hung"
            endings.append((ending, time.monotonic() - committed))
        return endings

    with started(LIFTED) as server, contextlib.ExitStack() as stack, ThreadPoolExecutor(OVERLOAD_CALLERS) as pool:
        callers = [stack.enter_context(dial(server)) for _ in range(OVERLOAD_CALLERS)]
        until = time.monotonic() + OVERLOAD_S
        endings = list(itertools.chain(*pool.map(converse, callers)))
    counts = Counter(ending for ending, _ in endings)
    print(f"{OVERLOAD_CALLERS} callers who ask without a pause for {OVERLOAD_S} s:", end=" ")
    print(f"{len(endings) - counts['hung']} of {len(endings)} responses ended; the goal is all")
    print(f"  {dict(counts)}; the longest took {max(seconds for _, seconds in endings):.0f} s")


if __name__ == "__main__":
    rows = {row.__name__: row for row in [uploads, recordings, limit, delays, overload]}
    if not set(sys.argv[1:]) <= set(rows):
        sys.exit(f"the rows are: {', '.join(rows)}")
    PEERS.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[1:] or rows:
        rows[name]()
        sys.stdout.flush()
