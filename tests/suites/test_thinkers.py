"""Function calls and reasoning, through the real socket and thinkers of our own."""

import asyncio
import json

import pytest
from agents import function_tool, set_tracing_disabled
from agents.realtime import RealtimeAgent, RealtimeRunner
from caller import PATIENCE, audio_of, of_type, pcm, text_of, transcribe, turn, words
from calling import QUESTION, TIMER, WEATHER, answer, calls_of, recall_calls, tool
from conftest import serving
from huggingface_hub import snapshot_download
from llama_server import MODEL, TEMPLATE

WRITTEN = {"output_modalities": ["text"], "tools": [TIMER, WEATHER]}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """The default one, whose template has no place for tools."""
    config = tmp_path_factory.mktemp("thinker") / "config.toml"
    config.write_text("server.max_talking = 64\ntalker.noise = 0")
    with serving(config) as running:
        yield running


def test_an_empty_conversation_gets_a_reply(call):
    caller = call(session={"instructions": "", "output_modalities": ["text"], "max_output_tokens": 8})
    caller.send("response.create")
    assert text_of(caller.until("response.done"))


def test_the_agents_sdk_has_a_spoken_question_answered_from_its_tool(thinker):
    set_tracing_disabled(True)
    cities, sound = [], bytearray()

    @function_tool
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        cities.append(city)
        return f"It is snowing in {city}."

    async def converse():
        agent = RealtimeAgent(name="Assistant", instructions="Answer in one short sentence.", tools=[get_weather])
        async with await RealtimeRunner(agent).run(model_config={"url": thinker.url, "api_key": "any"}) as session:
            await session.send_audio(pcm(turn("weather")))
            async for event in session:
                assert event.type != "error", event
                if event.type == "audio":
                    sound.extend(event.audio.data)
                elif event.type == "agent_end" and sound:
                    return

    asyncio.run(asyncio.wait_for(converse(), 2 * PATIENCE))
    assert cities == ["Paris"]
    assert {"snow", "snowing", "snowy"} & set(words(transcribe(thinker, bytes(sound))))


def test_it_calls_when_it_should_and_talks_when_it_should_not(thinker, call):
    caller = call(thinker, session=WRITTEN | {"max_output_tokens": 16})
    assert caller.events[-1]["session"]["tools"] == [TIMER, WEATHER]
    for question, expected in [
        ("Good evening!", None),
        ("Is it going to rain in Lisbon?", ("get_weather", {"city": "Lisbon"})),
        ("And in Rome?", ("get_weather", {"city": "Rome"})),
        ("What is the capital of Spain?", None),
        ("Start a timer for twelve minutes.", ("set_timer", {"minutes": 12})),
    ]:
        events = caller.ask(question)
        calls = calls_of(events)
        assert [(made["name"], json.loads(made["arguments"])) for made in calls] == [expected] * bool(expected)
        assert bool(text_of(events)) != bool(expected)
        for made in calls:
            answer(caller, made, "All is well.")


@pytest.mark.parametrize("dialect", ["ga", "beta"])
def test_a_call_streams_in_silence_and_its_result_informs_the_reply(thinker, call, dialect):
    headers = {"OpenAI-Beta": "realtime=v1"} if dialect == "beta" else None
    caller = call(thinker, dialect=dialect, headers=headers, session={"tools": [WEATHER]})
    events = caller.ask(QUESTION)
    [made] = calls_of(events)
    assert events[-1]["response"]["output"] == [made] and not audio_of(events) and not text_of(events)
    deltas, [done] = of_type(events, "arguments.delta"), of_type(events, "arguments.done")
    assert len(deltas) > 1 and "".join(event["delta"] for event in deltas) == done["arguments"] == '{"city": "Paris"}'
    assert done.get("name") == {"ga": "get_weather", "beta": None}[dialect] and done["call_id"] == made["call_id"]

    answer(caller, made, json.dumps({"conditions": "snow"}))
    caller.send("response.create", response={"max_output_tokens": 16})
    events = caller.until("response.done")
    assert "snow" in text_of(events).lower() and "{" not in text_of(events) and audio_of(events)


def test_every_tool_choice_is_obeyed(thinker, call):
    caller = call(thinker, session=WRITTEN)
    assert not calls_of(caller.ask(QUESTION, tool_choice="none", max_output_tokens=2, conversation="none"))
    [made] = calls_of(caller.ask("Hello.", tool_choice={"type": "function", "name": "set_timer"}, temperature=2))
    assert made["name"] == "set_timer" and 1 <= json.loads(made["arguments"])["minutes"] <= 90
    assert len(calls_of(caller.ask("Thank you.", tool_choice="required"))) == 1

    # Half a call is no call.
    events = caller.ask(QUESTION, max_output_tokens=2)
    assert [item["status"] for item in events[-1]["response"]["output"]] == ["incomplete"]
    assert not of_type(events, "arguments.done")


def test_a_duplex_call_is_one_burst_and_native_mode_carries_on_by_itself(thinker, call):
    session = {"max_output_tokens": 16, "extra_body": {"auto_response": True, "realtime_tools": [WEATHER]}}
    caller = call(thinker, dialect="duplex", query="duplex=1&autostart=0", session=session)
    caller.append(turn("weather", 16_000))
    events = [event for event in caller.until("response.done") if event["type"] != "response.listen"]
    assert [event["type"].removeprefix("response.") for event in events[-9:]] == [
        "created",
        "conversation.item.added",
        "conversation.item.created",
        "output_item.added",
        "function_call_arguments.delta",
        "function_call_arguments.done",
        "output_item.done",
        "conversation.item.done",
        "done",
    ]
    [made] = calls_of(events)
    assert events[-5]["delta"] == made["arguments"] == '{"city": "Paris"}'
    answer(caller, made, "It is foggy in Paris.")
    assert "foggy" in words(text_of(caller.until("response.done")))
    answer(caller, made, "Again.")
    error = caller.next("error")["error"]
    assert (error["code"], error["param"]) == ("invalid_function_call_output", "item.output")


def test_a_request_in_other_words_is_called_and_its_result_is_told(thinker, call):
    # As zod and a 64-bit integer write them.
    email = {"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[\w.+-]+@([a-z0-9-]+\.)+[a-z]{2,}$"}
    order = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
    receipt = tool("send_receipt", "E-mail the receipt for an order.", order_id=order, email=email)
    caller = call(thinker, session=WRITTEN | {"tools": [TIMER, WEATHER, receipt]})
    assert "email address" in text_of(caller.ask("I need proof of purchase for order 70412."))
    [made] = calls_of(caller.ask("It's A, D, A, at example dot com."))
    assert json.loads(made["arguments"]) == {"order_id": 70412, "email": "ada@example.com"}
    answer(caller, made, '{"sent": true, "reference": "R7"}')
    caller.send("response.create")
    assert text_of(caller.until("response.done")) == "That is done. The reference is R7."


def test_a_bad_tool_is_refused_by_name_and_the_session_keeps_its_own(thinker, call):
    caller = call(thinker, session=WRITTEN)
    explosive = {"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(60)]}
    for change, cause in [
        ({"tools": [{"name": "trap", "parameters": explosive}]}, "trap"),
        ({"tools": [{"name": "huge", "parameters": {"description": "x" * 1_000_000}}]}, "huge"),
        ({"tools": [{"name": "list", "parameters": {"type": "array"}}]}, "list"),
        ({"tools": [tool("seat", "", row={"type": "string", "pattern": "(a"})]}, "row"),
        ({"tools": [{"name": "<end_of_utterance>"}]}, "its name"),
        ({"tools": [{"name": f"f{n}"} for n in range(129)]}, "128 tools"),
        ({"tools": [WEATHER, WEATHER]}, "same name"),
        ({"tool_choice": {"type": "function", "name": "absent"}}, "absent"),
    ]:
        caller.send("session.update", session={"type": "realtime", **change})
        caller.send("response.create", response=change)
        for _ in range(2):
            error = caller.receive()["error"]
            assert error["code"] == "invalid_value" and cause in error["message"], error
    assert caller.update()["tools"] == [TIMER, WEATHER]
    answer(caller, {"call_id": "call_absent"}, "Sunny.")
    assert caller.receive()["error"]["code"] == "invalid_tool_call_id"


def test_a_template_of_its_own_carries_tools_and_reasoning_that_it_opens_is_not_spoken(start_server, call, tmp_path):
    source = snapshot_download(MODEL, allow_patterns=["config.json", "tokenizer*.json", "model.safetensors"])
    (folder := tmp_path / "model").mkdir()
    for name in ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]:
        (folder / name).symlink_to(f"{source}/{name}")
    reasoning = "{%- if 'Think' in messages[-1].content %}{{ '<think>\\n' }}{% endif %}"
    (folder / "chat_template.jinja").write_text(TEMPLATE.read_text() + reasoning)
    server = start_server("compute.weight_cache = false", "--thinker-model", folder)
    caller = call(server, session={"tools": [WEATHER]})

    [made] = calls_of(caller.ask(QUESTION, tool_choice="required", parallel_tool_calls=False))
    assert json.loads(made["arguments"]).keys() == {"city"}

    caller = call(server, session={"tools": [WEATHER], "max_output_tokens": 40})
    recall_calls(caller)
    events = caller.ask(QUESTION)
    [made] = calls_of(events)
    assert made["arguments"] == '{"city": "Paris"}' and not text_of(events) and not audio_of(events)
    answer(caller, made, "It is foggy in Paris.")
    caller.send("response.create")
    assert "foggy" in words(text_of(caller.until("response.done")))

    events = caller.ask("Think about cats.", max_output_tokens=8)
    assert events[-1]["response"]["usage"]["output_tokens"] > 0 and not text_of(events) and not audio_of(events)
