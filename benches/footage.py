"""Standing requests on real clips, played in real time at a native duplex session. The events are model-labelled.

bottle-detection.mp4 is from intel-iot-devkit/sample-videos (Intel, CC BY 4.0), big_buck_bunny_30s.mp4 from
bower-media-samples/big-buck-bunny-480p-30s (Blender Foundation, CC BY 3.0), and friday.mp4 and stream-of-water.mp4 from
mdn/interactive-examples (CC0 1.0), all on GitHub.
"""

import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from harness import antiphon, serving
from PIL import Image
from sight import jpeg
from watch import IN_TIME_S, PACKET_S, PACKETS_PER_FRAME, remarks_on

BOTTLES, BUNNY, FRIDAY, STREAM = "bottle-detection.mp4", "big_buck_bunny_30s.mp4", "friday.mp4", "stream-of-water.mp4"


class Case(NamedTuple):
    request: str
    # The remark has to hold this, and no other remark of the same excerpt does.
    word: str
    # When it begins to happen, by the clip's clock. `None` if it never does.
    event: float | None


class Excerpt(NamedTuple):
    clip: str
    start: float
    end: float
    cases: list[Case]


SETS = {
    # The question that counts was chosen on frames of this clip.
    "tuning": [
        Excerpt(BOTTLES, 1, 11, [Case("Tell me when the bottle is taken away.", "bottle", 6.3)]),
        Excerpt(BOTTLES, 8, 16, [Case("Let me know when the bottle is put back.", "bottle", 11)]),
        Excerpt(BOTTLES, 13.8, 22, [Case("Give me a sign once a bottle has been lifted off.", "bottle", 16.5)]),
        Excerpt(BOTTLES, 28.8, 35, [Case("I need to know if a bottle goes missing.", "bottle", 31.5)]),
    ],
    "held-out": [
        Excerpt(
            BUNNY,
            7,
            21,
            [
                Case("Tell me when you see a stream.", "stream", 11.8),
                Case("Should a bird show itself, speak up.", "bird", 15.8),
                Case("Tell me when a car appears.", "car", None),
            ],
        ),
        Excerpt(
            BUNNY,
            16.5,
            30,
            [
                Case("I want to hear about it when the bird flies off.", "bird", 20.3),
                Case("Let me know when you see a hole.", "hole", 23.2),
            ],
        ),
        Excerpt(BUNNY, 3, 11.5, [Case("Tell me when the tree is taken away.", "tree", None)]),
        Excerpt(BOTTLES, 19, 27, [Case("Sing out if a hand reaches in.", "hand", 22)]),
        Excerpt(
            FRIDAY,
            0,
            6,
            [Case("Tell me when a woman leaves.", "woman", None), Case("Warn me if the clock is gone.", "clock", None)],
        ),
        Excerpt(STREAM, 0, 3, [Case("Tell me when the rock is removed.", "rock", None)]),
    ],
}


def frames_of(clip: Path, start: float, end: float) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        rate = f"fps={1 / (PACKET_S * PACKETS_PER_FRAME)}:round=up"
        cut = ["-ss", str(start), "-to", str(end), "-i", str(clip), "-vf", rate]
        subprocess.run(["ffmpeg", "-v", "error", *cut, f"{folder}/%04d.bmp"], check=True)
        return [jpeg(Image.open(file)) for file in sorted(Path(folder).iterdir())]


def run(folder: Path, name: str) -> None:
    verdicts: Counter[str] = Counter()
    delays = []
    with serving(antiphon) as (port, _):
        for clip, start, end, cases in SETS[name]:
            frames = frames_of(folder / clip, start, end)
            # The last frame is held for two seconds, for a remark that is on its way.
            remarks = remarks_on(port, frames + 4 * frames[-1:], np.zeros(0), [case.request for case in cases])
            for request, word, event in cases:
                own = [(start + when, text) for when, text in remarks if word in text.lower()]
                if not own:
                    verdict = "rightly silent" if event is None else "missed"
                elif event is None or own[0][0] < event or len(own) > 1:
                    verdict = "early or false"
                else:
                    delays.append(own[0][0] - event)
                    verdict = "in time" if delays[-1] <= IN_TIME_S else "late"
                verdicts[verdict] += 1
                print(f"{verdict:15}{request}", *(f"{when:.1f} s: {text}" for when, text in own), sep="  ", flush=True)
    print(f"of {verdicts.total()} requests:", dict(verdicts))
    if delays:
        print(f"from the event to the remark's first audio: median {median(delays):.1f} s, at most {max(delays):.1f} s")
