"""SmolLM2-1.7B and SmolLM3-3B with their real weights. They are 9.6 GB, so only `tests/run thinkers` runs these."""

import json

import pytest
from caller import text_of
from calling import QUESTION, WEATHER, calls_of, tool

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]
PLAY = tool("play_song", "Play a song.", title={"type": "string"})
CANCEL = tool("cancel_order", "Cancel an order.", order_id={"type": "string"})


@pytest.mark.parametrize(
    ("model", "planner"), [("SmolLM2-1.7B-Instruct", "false"), ("SmolLM3-3B", "false"), ("SmolLM3-3B", "true")]
)
def test_it_calls_and_invents_no_value(start_server, call, monkeypatch, model, planner):
    monkeypatch.setattr("caller.PATIENCE", 600)
    thinker = f"[thinker]\nmodel = 'HuggingFaceTB/{model}'\nuse_planner = {planner}"
    server = start_server(f"talker.enabled = false\n{thinker}")

    def ask(text):
        events = call(server, session={"output_modalities": ["text"], "tools": [WEATHER, PLAY, CANCEL]}).ask(text)
        return [(one["name"], json.loads(one["arguments"].lower())) for one in calls_of(events)], text_of(events)

    assert ask(QUESTION)[0] == [("get_weather", {"city": "paris"})]
    assert ask("Please play the song over the rainbow.")[0] == [("play_song", {"title": "over the rainbow"})]
    made, said = ask("Cancel my order.")
    assert not made and said
