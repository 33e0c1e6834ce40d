"""Checks every kernel on a GPU, and then times the kernels, the thinker and whole conversations.

It needs no network and no Python package. A pipeline that is not in the hub's cache gets random weights.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gpu_models
from gpu_models import Pipeline
from harness import ROOT, SERVER

QUESTIONS = [ROOT / f"tests/fixtures/speech/{name}.flac" for name in ["france", "italy", "japan", "spain", "animal"]]
PICTURE = ROOT / "tests/fixtures/minicpm-o/tall.png"
OFFLINE = os.environ | {"HF_HUB_OFFLINE": "1"}


class NotMeasured(Exception):
    pass


class Bench:
    """Each part is given a share of the time, and what one does not use goes to the next."""

    def __init__(self, folder: Path, device: str, is_tiny: bool, seconds: float) -> None:
        self.folder, self.device, self.is_tiny, self.seconds = folder, device, is_tiny, seconds
        self.deadline = time.monotonic()
        self.bytes_per_s = self.free_gib = 0.0

    def left(self) -> float:
        return self.deadline - time.monotonic()

    def part(self, title: str, share: float, measure: Callable[[], None]) -> bool:
        self.deadline += share * self.seconds
        print(f"\n## {title}", flush=True)
        try:
            measure()
        except NotMeasured as cause:
            print(f"Not measured: {cause}", flush=True)
            return False
        return True

    def run(self, *command: object) -> str:
        try:
            done = subprocess.run(
                list(map(str, command)), capture_output=True, text=True, env=OFFLINE, timeout=self.left()
            )
        except subprocess.TimeoutExpired:
            raise NotMeasured(f"{Path(str(command[0])).name} {command[1]} ran out of time") from None
        if done.returncode:
            wrong = [line for line in done.stdout.splitlines() if "WRONG" in line]
            raise NotMeasured("\n".join(wrong + done.stderr.splitlines()[-3:]))
        return done.stdout

    def config(self, name: str, text: str) -> Path:
        path = self.folder / f"{name}.toml"
        path.write_text(f'compute.device = "{self.device}"\n{text}')
        return path

    def kernels(self) -> None:
        file, size = self.folder / "timings.json", "tiny" if self.is_tiny else "full"
        report = self.run(SERVER, "doctor", "--device", self.device, "--time", size, "--timings", file)
        print(report, end="")
        timings = json.loads(file.read_text())
        ordinal = self.device.partition(":")[2] or "0"
        self.bytes_per_s = timings["bytes_per_s"]
        self.free_gib = float(re.findall(rf"(?m)^cuda:{ordinal} .* ([\d.]+) of [\d.]+ GiB free", report)[0])

        gemms = [row for row in timings["rows"] if "gemm" in row["cost"] and "true f32" not in row["name"]]
        shapes = sorted({tuple(row["cost"]["gemm"]) for row in gemms})
        try:
            found = self.run(sys.executable, ROOT / "benches/cublas.py", ordinal, json.dumps(shapes))
        except NotMeasured as cause:
            print(f"\nNot beside cuBLAS: {cause}")
            return
        print("\nBeside cuBLAS in f16, where the target is 70%. Our times include rounding the inputs from f32.")
        seconds = dict(zip(shapes, json.loads(found), strict=True))
        for row in gemms:
            print(f"{row['name']:48}{seconds[tuple(row['cost']['gemm'])] / row['seconds']:6.0%} of cuBLAS")

    def thinker(self) -> None:
        model = gpu_models.dense_thinker(self.is_tiny)
        prompt, reply, large = (8, 4, 2) if self.is_tiny else (512, 128, 64)
        config = self.config("thinker", gpu_models.thinker_alone(self.folder, model))
        command = [SERVER, "bench", "thinker", "--config", config, "--random-weights", "--json", "--rounds", 3]
        command += ["--prompt", prompt, "--reply", reply]
        ours = json.loads(self.run(*command))
        prefill, decode = ours["prefill_tokens_per_s"], ours["decode_tokens_per_s"]
        share = gpu_models.step_bytes(model, prompt + reply // 2) * decode / self.bytes_per_s
        print(
            f"{gpu_models.parameters(model) / 1e9:.1f} billion random weights in int8, with {prompt} tokens of prompt"
        )
        print(f"Prefill: {prefill:.0f} tokens/s")
        print(f"Decode at batch 1: {decode:.1f} tokens/s, {share:.0%} of copy bandwidth (target 70%)")
        together = json.loads(self.run(*command, "--batch", large))["decode_tokens_per_s"]
        print(f"Decode at batch {large}: {together:.0f} tokens/s", flush=True)

        peer = shutil.which("llama-bench")
        if not peer or not (self.is_tiny or "CUDA" in self.run(peer, "--list-devices")):
            print("Not beside llama.cpp: no llama-bench on PATH finds a CUDA device")
            return
        gguf = self.folder / "thinker.gguf"
        gpu_models.write_gguf(gguf, model)
        peer_command: list[object] = [peer, "-m", gguf, "-r", 3, "-ngl", 999, "-fa", 1, "-o", "json"]
        if not self.is_tiny:
            peer_command += ["--device", "CUDA" + (self.device.partition(":")[2] or "0")]
        for name, own, target, flags in [
            ("Prefill", prefill, "", ["-p", prompt, "-n", 0]),
            ("Decode", decode, " (target 1.2)", ["-p", 0, "-n", reply, "-d", prompt]),
        ]:
            [theirs] = json.loads(self.run(*peer_command, *flags))
            speed = theirs["avg_ts"]
            print(f"{name} in llama.cpp's {theirs['backends']} build, Q8_0: {speed:.1f} tokens/s; ", end="")
            print(f"ratio {own / speed:.2f}{target}")
        gguf.unlink()

    @contextlib.contextmanager
    def serving(self, *flags: object) -> Iterator[str]:
        """Gives the server's URL."""
        log = self.folder / "serve.log"
        command = list(map(str, [SERVER, "serve", "--port", 0, *flags]))
        with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, env=OFFLINE) as server:
            try:
                while not (ready := re.search(r"ready at (ws://\S+),", log.read_text())):
                    if server.poll() is not None:
                        raise NotMeasured(log.read_text().splitlines()[-1])
                    if self.left() < 0:
                        raise NotMeasured("the server ran out of time while loading")
                    time.sleep(0.1)
                yield ready[1]
            finally:
                server.kill()

    def conversations(self, pipeline: Pipeline) -> None:
        if self.free_gib < pipeline.needs_gib:
            print(f"Left out: it needs {pipeline.needs_gib} GiB, and the GPU has {self.free_gib} free")
            return
        flags: list[object] = ["--device", self.device, "--config", pipeline.shipped]
        is_cached = False
        with contextlib.suppress(NotMeasured):
            is_cached = not self.is_tiny and "is ready" in self.run(SERVER, "pull", "--config", pipeline.shipped)
        if not is_cached:
            flags = ["--random-weights", "--config", self.config(pipeline.name, pipeline.write(self.folder))]
        began = time.monotonic()
        with self.serving(*flags) as url:
            print(f"{'Real' if is_cached else 'Random'} weights, ready in {time.monotonic() - began:.0f} s")
            turns = 1 if self.is_tiny else 5
            latency = self.run(SERVER, "bench", "latency", *QUESTIONS, "--url", url, "--turns", turns, "--json")
            median = json.loads(latency)["first_sound_ms"]["median"]
            print(f"Commit to first sound: {median:.0f} ms, the median of {turns} (target {pipeline.first_sound_ms})")
            held, missed = search(pipeline.callers, lambda callers: self.holds(url, callers))
            bound = f"and {missed} were not" if missed else "and no more were tried"
            print(f"Callers held: {held}, {bound} (target {pipeline.callers})", flush=True)

    def duplex(self, config: str, size: tuple[int, int], unit: str, *more: object) -> None:
        """`size` is the number of sessions, and the seconds that each lasts."""
        (sessions, seconds), needs_gib = ((2, 1), 0) if self.is_tiny else (size, 48)
        if self.free_gib < needs_gib:
            print(f"Left out: it needs {needs_gib} GiB, and the GPU has {self.free_gib} free")
            return
        flags = ["--config", self.config("duplex", config), "--random-weights", "--json", *more]
        flags += ["--sessions", sessions, "--seconds", seconds]
        found = json.loads(self.run(SERVER, "bench", "duplex", QUESTIONS[0], *flags))
        print(f"Random weights, {sessions} sessions of {seconds} s")
        print(f"A {unit} takes {found['frame_ms']:.1f} ms, and the slowest took {found['slowest_frame_ms']:.1f}")
        print(f"Late {unit}s: {found['late_frames']} of {found['frames']} (target none)", flush=True)

    def voicechat(self) -> None:
        self.duplex(gpu_models.voicechat(self.folder, self.is_tiny), (64, 120), "frame")

    def minicpm(self) -> None:
        self.duplex(gpu_models.minicpm(self.folder, self.is_tiny), (16, 35), "unit", "--picture", PICTURE)

    def holds(self, url: str, callers: int) -> bool | None:
        """By the goals of `bench load`, unless there is no time for a run."""
        ramp, seconds = (0, 1) if self.is_tiny else (10, 15)
        if self.left() < ramp + seconds + 15:
            return None
        report, tokens = self.folder / "load", 2 if self.is_tiny else 40
        flags = ["--callers", callers, "--ramp", ramp, "--seconds", seconds, "--max-tokens", tokens, "-o", report]
        try:
            self.run(SERVER, "bench", "load", *QUESTIONS, "--url", url, *flags)
        except NotMeasured:
            if self.left() > 0:
                raise
            return None
        run: dict[str, Any] = json.loads(report.with_suffix(".json").read_text())["runs"][0]
        figures = [run[name]["p90"] for name in ["first_sound_ms", "longest_stall_ms"]]
        first, stall = ("none" if figure is None else f"{figure:.0f} ms" for figure in figures)
        print(f"{callers} callers: p90 first sound {first}, p90 stall {stall}, {run['failed_turns']} failed turns")
        return bool(run["meets_goals"])


def search(first: int, holds: Callable[[int], bool | None], runs: int = 3) -> tuple[int, int | None]:
    """The most that were held, and the fewest that were not. It doubles or halves, and then halves the gap."""
    held, missed, callers = 0, None, first
    for _ in range(runs):
        verdict = holds(callers) if callers > held else None
        if verdict is None:
            break
        held, missed = (callers, missed) if verdict else (held, callers)
        callers = 2 * held if missed is None else (held + missed) // 2
    return held, missed


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/run gpu", description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda, or cuda:N")
    parser.add_argument("--seconds", type=float, default=470, help="it ends within this time [default: %(default)s]")
    parser.add_argument("--tiny", action="store_true", help="tiny models, which show only that the command works")
    args = parser.parse_args()
    if not re.fullmatch(r"cuda(:\d+)?", args.device):
        parser.error("--device must be cuda or cuda:N")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), args.device, args.tiny, args.seconds)
        # Nothing else is worth timing on a GPU whose results are wrong.
        if not bench.part("Kernels", 0.15, bench.kernels):
            sys.exit(1)
        default, omni = gpu_models.pipelines(args.tiny)
        done = [
            bench.part("The thinker", 0.08, bench.thinker),
            bench.part("Nemotron VoiceChat", 0.32, bench.voicechat),
            bench.part("MiniCPM-o", 0.14, bench.minicpm),
            bench.part("Conversations with the default models", 0.11, lambda: bench.conversations(default)),
            bench.part("Conversations with Qwen3-Omni", 0.2, lambda: bench.conversations(omni)),
        ]
    sys.exit(not all(done))


if __name__ == "__main__":
    main()
