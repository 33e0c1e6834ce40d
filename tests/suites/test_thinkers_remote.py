"""A remote thinker: a real llama-server, and a scripted endpoint for the wire and for errors."""

import base64
import contextlib
import io
import json
import os
import queue
import subprocess
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from caller import BINARY, PATIENCE, ROOT, audio_of, of_type, text_of, transcribe, turn, words
from calling import QUESTION, TIMER, WEATHER, answer, calls_of, recall_calls
from conftest import serving
from llama_server import llama_server
from mocks import running
from pictures import CAT, DAMAGED, encode
from PIL import Image

KEY = "sk-of-the-remote-thinker"
# Nothing listens at the proxy, which is not to be used.
PROXY = {"HTTP_PROXY": "http://127.0.0.1:1", "NO_PROXY": "", "no_proxy": ""}
ENVIRONMENT = os.environ | PROXY | {"ANTIPHON_THINKER_API_KEY": KEY, "RUST_LOG": "trace"}
DONE = b"data: [DONE]\n\n"
# In a script, waits for the other side to close the connection.
HANG = object()
# The same, while it sends empty deltas.
IDLE = object()


@pytest.mark.slow
def test_a_turn_a_barge_in_and_a_call_through_llama_server(start_server, call):
    with llama_server() as url:
        server = start_server("", "--thinker-url", f"{url}/v1", "--thinker-model", "smol")
        caller = call(server, session={"audio": {"input": {"turn_detection": {"type": "semantic_vad"}}}})
        caller.append(turn("france"))
        events = caller.until("response.done")
        assert "paris" in words(transcribe(server, audio_of(events)))
        assert events[-1]["response"]["usage"]["output_tokens"] > 3

        caller = call(server, session={"instructions": ""})
        caller.write("Write a very long story about a farm, in many chapters.")
        caller.send("response.create", response={"max_output_tokens": 1800})
        caller.next("audio.delta")
        caller.send("output_audio_buffer.clear")
        assert caller.next("response.done")["response"]["status"] == "cancelled"
        while (slot := json.load(urllib.request.urlopen(f"{url}/slots"))[0])["is_processing"]:
            time.sleep(0.05)
        assert slot["next_token"][0]["has_next_token"], "it went on to its end"
        caller.send("response.create", response={"max_output_tokens": 1800})
        caller.next("audio.delta")
        caller.update(max_output_tokens=16)
        caller.append(turn("italy"))
        assert caller.next("response.done")["response"]["status_details"]["reason"] == "turn_detected"
        assert "rome" in words(text_of(caller.until("response.done")))

        caller = call(server, session={"tools": [WEATHER], "tool_choice": {"type": "function", "name": "get_weather"}})
        caller.update(max_output_tokens=40)
        recall_calls(caller)
        caller.append(turn("weather"))
        events = caller.until("response.done")
        [made] = calls_of(events)
        assert made["name"] == "get_weather" and json.loads(made["arguments"]) == {"city": "Paris"}
        assert not audio_of(events)
        answer(caller, made, "It is foggy in Paris.")
        caller.send("response.create", response={"tool_choice": "none", "max_output_tokens": 24})
        assert "foggy" in words(text_of(caller.until("response.done")))


@pytest.mark.slow
def test_a_template_that_insists_on_alternation_takes_any_conversation(start_server, call):
    with llama_server(ROOT / "tests/fixtures/templates/strict.jinja") as url:
        server = start_server("", "--thinker-url", f"{url}/v1", "--thinker-model", "smol")
        caller = call(server, session={"output_modalities": ["text"], "max_output_tokens": 8, "temperature": 0})
        caller.write("Hello there.", item={"role": "assistant"})
        for role in [None, None, "system", "user"]:
            if role:
                caller.write("Be brief.", item={"role": role})
            caller.send("response.create")
            assert text_of(caller.until("response.done")), role


def delta(**fields):
    return f"data: {json.dumps({'choices': [{'delta': fields}]})}\n\n".encode()


def finish(reason):
    return f"data: {json.dumps({'choices': [{'finish_reason': reason}]})}\n\n".encode() + DONE


def call_delta(index, **function):
    return delta(tool_calls=[{"index": index, "function": function}])


class Endpoint:
    """Answers each request with the next script: a status, and then the pieces of a body."""

    def __init__(self):
        self.scripts, self.requests, self.hangups = queue.Queue(), queue.Queue(), queue.Queue()

    def will(self, *pieces, status=200):
        self.scripts.put((status, pieces))

    def serve(self, handler):
        body = json.loads(handler.rfile.read(int(handler.headers["content-length"])))
        assert (handler.path, handler.headers["authorization"]) == ("/v1/chat/completions", f"Bearer {KEY}")
        self.requests.put(body)
        status, pieces = self.scripts.get(timeout=PATIENCE)
        if status:
            handler.send_response(status)
            handler.end_headers()
        for piece in pieces:
            if piece is HANG:
                with contextlib.suppress(ConnectionError):
                    handler.rfile.read()
                self.hangups.put(True)
            elif piece is IDLE:
                with contextlib.suppress(ConnectionError):
                    while handler.wfile.write(delta(content="")):
                        time.sleep(0.1)
            else:
                handler.wfile.write(piece)


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    endpoint, folder = Endpoint(), tmp_path_factory.mktemp("remote")

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            endpoint.serve(self)

        def log_message(self, *_):
            pass

    with running(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as port, open(folder / "log", "w") as log:
        profile = (ROOT / "configs/remote.toml").read_text().replace("8001", str(port))
        profile = profile.replace("timeout_s = 10", "timeout_s = 4").replace("enabled = false", "enabled = true")
        profile += "speculate = false\n[server]\nmax_talking = 64\n[talker]\nnoise = 0\n"
        (folder / "config.toml").write_text(profile)
        with serving(folder / "config.toml", env=ENVIRONMENT, stderr=log) as server:
            yield server, endpoint
    log = (folder / "log").read_text()
    assert log and KEY not in log and "quota" not in log


@pytest.fixture
def remote(scripted):
    server, endpoint = scripted
    endpoint.__init__()
    return server, endpoint


def test_a_failure_costs_one_response_and_not_the_session(remote, call):
    server, endpoint = remote
    caller = call(server, session={"output_modalities": ["text"]})
    for status, pieces, cause in [
        (429, [json.dumps({"error": {"message": f"No quota for {KEY}."}}).encode()], "429 Too Many Requests: No quota"),
        (401, [json.dumps({"error": {"message": KEY[:12]}}).encode()], "401"),
        (None, [], "cannot be reached"),
        (200, [b"<html>Welcome</html>"], "stream of events"),
        (200, [delta(content="Half"), b'data: {"error": "Out of memory."}\n\n'], "Out of memory."),
        (200, [delta(content="Half")], "broke off"),
        (200, [delta(reasoning="Hm."), finish("length")], "if it reasons first"),
        (200, [delta(content=""), DONE], "empty reply"),
        (200, [delta(content="Half"), b": ping\n\n", IDLE], "nothing for 4 s"),
    ]:
        endpoint.will(*pieces, status=status)
        response = caller.ask("Hello.")[-1]["response"]
        message = response["status_details"]["error"]["message"]
        assert response["status"] == "failed" and cause in message and KEY[:12] not in message, message
    endpoint.will(delta(content="Still here."), DONE)
    assert text_of(caller.ask("Hello.")) == "Still here."


def test_a_barge_in_closes_the_request_and_makes_no_call_and_waiting_holds_no_device(remote, call):
    server, endpoint = remote
    caller = call(server, session={"tools": [WEATHER]})
    endpoint.will(delta(content="Let me look."), call_delta(0, name="get_weather", arguments='{"city": "Paris"}'), HANG)
    endpoint.will(delta(content="Yes?"), DONE)
    caller.write(QUESTION)
    caller.send("response.create")
    # Its words are spoken, and the caller is heard, while the request is open.
    assert audio_of(caller.until("arguments.delta"))
    caller.append(turn("interruption"))
    events = caller.until("response.done")
    assert events[-1]["response"]["status_details"]["reason"] == "turn_detected"
    assert not calls_of(events) and not of_type(events, "arguments.done")
    assert endpoint.hangups.get(timeout=PATIENCE) and text_of(caller.until("response.done")) == "Yes?"
    assert "tool_calls" not in json.dumps([endpoint.requests.get() for _ in range(2)][1]["messages"])


@pytest.mark.parametrize("dialect", ["ga", "duplex"])
def test_words_and_calls_are_passed_on_and_reasoning_is_not(remote, call, dialect):
    server, endpoint = remote
    query = "duplex=1&autostart=0" if dialect == "duplex" else "model=any"
    caller = call(server, dialect=dialect, query=query, session={"tools": [WEATHER, TIMER], "instructions": "Help."})
    thoughts = [delta(reasoning_content="A secret."), delta(content="<think>Another.</th"), delta(content="ink>\n")]
    calls = [call_delta(0, name="get_weather", arguments='{"city": '), call_delta(0, arguments='"Paris"}')]
    calls.append(call_delta(1, name="set_timer", arguments='{"minutes": 5}'))
    endpoint.will(*thoughts, delta(content="One moment, please."), *calls, DONE)
    events = caller.ask(QUESTION)
    while caller.open_responses:
        events += caller.until("response.done")
    assert text_of(events) == "One moment, please."
    assert dialect == "duplex" or words(transcribe(server, audio_of(events))) == words(text_of(events))
    places = [event["output_index"] for event in of_type(events, "arguments.done")]
    assert (places, len(of_type(events, "response.done"))) == {"ga": ([1, 2], 1), "duplex": ([0, 0], 3)}[dialect]
    request = endpoint.requests.get()
    assert [tool["function"]["name"] for tool in request["tools"]] == ["get_weather", "set_timer"]
    assert (request["model"], request["chat_template_kwargs"]) == ("Qwen/Qwen3-30B-A3B", {"enable_thinking": False})

    weather, timer = calls_of(events)
    answer(caller, weather, "Foggy.")
    answer(caller, timer, "")
    endpoint.will(delta(content="Fog."), DONE)
    caller.send("response.create")
    caller.until("response.done")
    _, _, first, fog, second, done = endpoint.requests.get()["messages"]
    assert fog == {"role": "tool", "tool_call_id": first["tool_calls"][0]["id"], "content": "Foggy."}
    assert json.loads(second["tool_calls"][0]["function"]["arguments"]) == {"minutes": 5} and done["role"] == "tool"


def test_a_signed_call_goes_back_with_its_signature_and_its_sibling(remote, call):
    server, endpoint = remote
    caller = call(server, session={"tools": [WEATHER, TIMER], "output_modalities": ["text"]})
    signature = {"google": {"thought_signature": "c2lnbmVk"}}
    first = {"index": 0, "function": {"name": "get_weather", "arguments": '{"city": '}, "extra_content": signature}
    pieces = [delta(tool_calls=[first]), call_delta(1, name="set_timer", arguments='{"minutes": ')]
    endpoint.will(*pieces, call_delta(0, arguments='"Paris"}'), call_delta(1, arguments="5}"), DONE)
    made = calls_of(caller.ask(QUESTION))
    assert [json.loads(one["arguments"]) for one in made] == [{"city": "Paris"}, {"minutes": 5}]
    for one in reversed(made):
        answer(caller, one, "Fine.")
    endpoint.will(delta(content="It is"), finish("content_filter"))
    caller.send("response.create")
    response = caller.until("response.done")[-1]["response"]
    assert (response["status"], response["status_details"]["reason"]) == ("incomplete", "content_filter")
    request = [endpoint.requests.get() for _ in range(2)][1]
    *_, calls, one, other = request["messages"]
    assert [own.get("extra_content") for own in calls["tool_calls"]] == [signature, None]
    assert [own["id"] for own in calls["tool_calls"]] == [one["tool_call_id"], other["tool_call_id"]]
    assert "temperature" not in request


def test_pictures_are_sent_and_a_standing_request_goes_by_yes_and_no(remote, call):
    server, endpoint = remote
    caller = call(server, session={"output_modalities": ["text"], "speak_first": True})

    def show(data):
        part = {"type": "input_image", "image_url": f"data:image/png;base64,{data}"}
        caller.send("conversation.item.create", item={"type": "message", "role": "user", "content": [part]})

    show(encode(CAT, "PNG"))
    endpoint.will(delta(content="A cat."), DONE)
    caller.ask("What is this?")
    picture, question = endpoint.requests.get()["messages"][-1]["content"]
    sent = Image.open(io.BytesIO(base64.b64decode(picture["image_url"]["url"].split(",")[1])))
    assert sent.size == Image.open(CAT).size and question["text"] == "What is this?"

    assert text_of(caller.ask("Tell me when you see a cat.")) == "Okay, I will let you know."
    endpoint.will(delta(content="Yes, there is."), DONE)
    assert text_of(caller.until("response.done")) == "I see a cat."
    show(DAMAGED)
    assert caller.next("error")["error"]["code"] == "invalid_image"


def test_the_key_is_not_printed_and_a_bad_url_is_refused():
    def config(url):
        command = [BINARY, "config", "--thinker-url", url, "--thinker-model", "any"]
        return subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)

    printed = config("http://127.0.0.1:1/v1").stdout
    assert 'api_key = "(hidden)"' in printed and KEY not in printed
    refused = config(f"http://me:{KEY}@127.0.0.1:1/v1")
    assert refused.returncode and "--thinker-url" in refused.stderr and KEY not in refused.stderr
