"""The comparisons behind docs/performance.md. Start it with benches/run.

Timings alternate between the two sides, since a shared machine's speed drifts.
"""

import os
import sys
from pathlib import Path

import accuracy
import calls
import evaluation
import footage
import pauses
import sight
import stages
import watch
from harness import CONFIG, THREADS

if __name__ == "__main__":
    settings = Path(os.environ["ANTIPHON_CONFIG"]).read_text() if "ANTIPHON_CONFIG" in os.environ else ""
    CONFIG.write_text(f"compute.threads = {THREADS}\n{settings}")
    match sys.argv[1:]:
        case ["thinker"]:
            stages.thinker()
        case ["stages"]:
            stages.hearing()
            stages.speech()
            stages.start()
        case ["latency"]:
            calls.latency()
        case ["load"]:
            calls.load("--callers", 8, "--search")
        case ["load", callers]:
            calls.load("--callers", callers)
        case ["idle"]:
            calls.idle()
        case ["turns", *flags]:
            calls.turns(*flags)
        case ["calls"]:
            calls.scripted()
        case ["long"]:
            calls.long()
        case ["hearing", folder]:
            accuracy.hearing(folder)
        case ["digits"]:
            accuracy.digits()
        case ["pauses", folder]:
            pauses.run(folder)
        case ["speech"]:
            accuracy.speech()
        case ["frame"]:
            sight.frame()
        case ["eval"]:
            evaluation.run()
        case ["sight"]:
            sight.run()
        case ["watch"]:
            watch.run("held-out")
        case ["watch", "tuning"]:
            watch.run("tuning")
        case ["footage", folder]:
            footage.run(Path(folder), "held-out")
        case ["footage", folder, "tuning"]:
            footage.run(Path(folder), "tuning")
        case _:
            sys.exit("that is no comparison; the top of benches/run lists them")
