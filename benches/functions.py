"""What declared functions add to the first sound of a turn that calls none. Start it with benches/run."""

import json
import sys
import time
from statistics import median

from harness import PEERS, ROOT, report
from neighbours import QUESTIONS, ask, dial, started
from sight import wait

SCENARIO = json.loads((ROOT / "scenarios/bicycle-workshop.json").read_text(encoding="utf-8"))
TOOLS = [{"type": "function"} | tool for tool in SCENARIO["tools"][:3]]
ROUNDS = 7


def main() -> None:
    def first_sound(tools: list[object]) -> float:
        waits = []
        with dial(server, instructions=SCENARIO["instructions"], tools=tools) as caller:
            for turn in range(len(QUESTIONS)):
                committed = ask(caller, turn)
                wait(caller, "response.output_audio.delta")
                waits.append(1000 * (time.monotonic() - committed))
                if any(item["type"] != "message" for item in wait(caller, "response.done")["response"]["output"]):
                    sys.exit("a turn made a call")
        return median(waits)

    PEERS.mkdir(parents=True, exist_ok=True)
    pairs = []
    for _ in range(ROUNDS):
        # A server that had heard the questions before would have their embeddings already.
        with started() as server:
            pairs.append((first_sound([*TOOLS]), first_sound([])))
    report("commit to first sound with three functions, ms", "with none", pairs)


if __name__ == "__main__":
    main()
