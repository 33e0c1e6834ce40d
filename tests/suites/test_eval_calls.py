"""`antiphon eval calls`, against the real server and against one that misbehaves on cue."""

import json
import subprocess

import pytest
from caller import BINARY
from calling import QUESTION, WEATHER
from mocks import calling_server

PARIS = {"name": "get_weather", "arguments": {"city": "Paris"}}


@pytest.fixture
def play(tmp_path):
    def run(url, calls, *flags):
        file, report = tmp_path / "calls.json", tmp_path / "report.json"
        scenario = {"tools": [WEATHER], "results": {"get_weather": "It is snowing."}, "calls": calls}
        file.write_text("\ufeff" + json.dumps(scenario))
        command = [BINARY, "eval", "calls", file, "--url", url, "--output", report, *flags]
        result = subprocess.run(command, capture_output=True, text=True, timeout=300)
        return result.returncode, result.stdout + result.stderr, report.exists() and json.loads(report.read_text())

    return run


def entries(call, kind):
    return [entry for entry in call["transcript"] if entry["type"] == kind]


@pytest.mark.parametrize("flags", [["--typed"], ["--quick", "--line", "g711"], ["--voices", "en_US-ljspeech-medium"]])
def test_a_real_call_is_played_answered_and_passed(server, play, flags):
    status, text, report = play(server.url, [{"caller": [QUESTION, "Is it cold in Oslo?"], "wanted": PARIS}], *flags)
    assert (status, report["format_version"], report["totals"]["passed"]) == (0, 1, 1), text
    [call] = report["calls"]
    assert [entry["text"] for entry in entries(call, "said")] == [QUESTION]
    assert ["Paris" in entry["text"] for entry in entries(call, "heard")] == [True] * ("--typed" not in flags)
    assert [entry["type"] for entry in call["transcript"][-2:]] == ["called", "replied"]


def test_an_invented_value_is_counted_apart_and_fails_the_run(play):
    def answer(item):
        words = item["content"][0]["text"] if "content" in item else ""
        return ("get_weather", {"city": "Paris" if "Paris" in words else "Lima"}) if "weather" in words else "Well."

    calls = [
        {"caller": [QUESTION], "wanted": [PARIS], "results": {"get_weather": {"sky": "clear"}}},
        {"caller": ["How is the weather?", "Never mind."]},
        {"caller": ["Is it wet in Paris?"], "wanted": PARIS},
    ]
    with calling_server(answer) as (url, received):
        status, text, report = play(url, calls, "--typed", "--concurrency", "3", "--min-passed", "0")
        assert status == 1 and 'INVENTED city "Lima"' in text and "1 of 3 passed, 1 with an invented value" in text
        assert report["calls"][1]["marks"][0]["invented"] == [{"parameter": "city", "value": "Lima"}]
        assert report["calls"][2]["missing"][0]["arguments"] == {"city": "Paris"}
        outputs = {event.get("item", {}).get("output") for event in received}
        assert outputs == {None, '{"sky":"clear"}', "It is snowing."}
        for floor, expected in [("50", 0), ("51", 1)]:
            status, _, report = play(url, calls, "--typed", "--calls", "1,3", "--min-passed", floor)
            assert (status, [call["number"] for call in report["calls"]]) == (expected, [1, 3])
        assert "has no call 4" in play(url, calls, "--typed", "--calls", "4")[1]


def test_a_server_that_calls_for_ever_or_never_answers_is_given_up_on(play):
    with calling_server(lambda _: ("get_weather", {"city": "Paris"})) as (url, _):
        status, _, report = play(url, [{"caller": [QUESTION]}], "--typed")
        assert (status, len(entries(report["calls"][0], "called"))) == (1, 5)
    with calling_server(lambda _: None) as (url, _):
        status, text, report = play(url, [{"caller": ["Hello."]}], "--typed", "--timeout", "1", "--min-passed", "0")
        assert (status, report["totals"]["errors"], report["totals"]["passed"]) == (1, 1, 0)
        assert "no whole response came in 1s" in text
