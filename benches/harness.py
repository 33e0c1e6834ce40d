"""What the comparisons share: where things are, servers, and the form of a result."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PEERS = ROOT / "target/peers"
LLAMA = PEERS / "llama/build/bin"
ANTIPHON = ROOT / "target/release/antiphon"
# Another build of the server can be measured with this build's load driver.
SERVER = Path(os.environ.get("ANTIPHON_BINARY") or ANTIPHON)
CONFIG = PEERS / "antiphon.toml"
# Both sides are given this many.
THREADS = int(os.environ.get("THREADS") or len(os.sched_getaffinity(0)))


def output(*command: object) -> Any:
    return json.loads(subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE).stdout)


@contextlib.contextmanager
def serving(command: Callable[[int], list[object]]) -> Iterator[tuple[int, int]]:
    """Starts a server on a free port, and gives the port and the process id once it has stopped loading."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with subprocess.Popen(
        list(map(str, command(port))), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            while True:
                if process.poll() is not None:
                    sys.exit(f"this did not start: {process.args!r}")
                try:
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                    break
                except urllib.error.URLError as error:
                    # The baseline has no such route, and asks for an upgrade.
                    if getattr(error, "code", None) == 426:
                        break
                    time.sleep(0.02)
            yield port, process.pid
        finally:
            process.terminate()


def antiphon(port: int) -> list[object]:
    return [SERVER, "serve", "--config", CONFIG, "--port", port]


def report(figure: str, peer: str, pairs: list[tuple[float, float]]) -> None:
    ratios = sorted(ours / theirs for ours, theirs in pairs)
    ours, theirs = map(median, zip(*pairs, strict=True))
    ratio = f"{median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    print(f"{figure}: Antiphon {ours:.1f}, {peer} {theirs:.1f}; ratio {ratio}")


def resident_mb(pid: int) -> tuple[float, float]:
    """Now, and at its peak."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    now, peak = (int(status[key].split()[0]) * 1024 / 1e6 for key in ("VmRSS", "VmHWM"))
    return now, peak


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
