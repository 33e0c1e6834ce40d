"""Scripted stand-ins for other people's servers: duplex and Realtime ones, and an HTTP one for a judge or a hub."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from websockets.sync.server import serve

LISTEN = {"type": "response.listen", "response": {"metadata": {"model_listen": True}}}
COMMITTED = {"type": "input_audio_buffer.committed"}


def response(name, text, status="completed"):
    return [
        {"type": "response.created", "response": {"id": name}},
        {"type": "response.output_audio_transcript.delta", "response_id": name, "delta": text},
        {"type": "response.output_audio.delta", "response_id": name, "delta": "QEBA" * 1600},
        {"type": "response.done", "response": {"id": name, "status": status}},
    ]


@contextlib.contextmanager
def running(server):
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield server.socket.getsockname()[1]
    finally:
        server.shutdown()


@contextlib.contextmanager
def duplex_server(after_commit=(COMMITTED, LISTEN), capabilities=None, closes=True):
    """Gives its URL, and all that it has received. A number in `after_commit` is a wait."""
    received = []

    def converse(socket):
        received.append({"type": "path", "path": socket.request.path})
        for event in map(json.loads, socket):
            received.append(event)
            answers = {
                "session.update": [{"type": "session.created", "session": {"capabilities": capabilities or {}}}],
                "input_audio_buffer.commit": after_commit,
                "playback.ack": [
                    {"type": "playback.acknowledged"},
                    {"type": "error", "error": {"code": "playback_ack_too_late"}},
                ],
                "session.close": [{"type": "session.closed"}] * closes,
            }
            for answer in answers.get(event["type"], []):
                socket.send(json.dumps(answer)) if isinstance(answer, dict) else threading.Event().wait(answer)

    with running(serve(converse, "127.0.0.1", 0, max_size=None)) as port:
        yield f"ws://127.0.0.1:{port}/v1/realtime", received


@contextlib.contextmanager
def calling_server(answer):
    """A Realtime server for typed turns. Gives its URL, and all that it has received.

    `answer` takes the last item, and gives words, a function's name and arguments, or None to stay silent.
    """
    received = []

    def converse(socket):
        for event in map(json.loads, socket):
            received.append(event)
            if event["type"] == "session.update":
                socket.send(json.dumps({"type": "session.updated"}))
            elif event["type"] == "conversation.item.create":
                last = event["item"]
            elif reply := answer(last):
                item = {"type": "message", "content": [{"text": reply}]}
                if isinstance(reply, tuple):
                    item = {"type": "function_call", "call_id": "c", "name": reply[0]}
                    item["arguments"] = json.dumps(reply[1])
                socket.send(json.dumps({"type": "response.created"}))
                socket.send(json.dumps({"type": "response.done", "response": {"output": [item]}}))

    with running(serve(converse, "127.0.0.1", 0)) as port:
        yield f"ws://127.0.0.1:{port}/v1/realtime", received


@contextlib.contextmanager
def http_server(answer):
    """`answer` takes a path and a JSON body, and gives a status, bytes and perhaps headers."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            status, content, *headers = answer(self.path, json.loads(body or "null"))
            self.send_response(status)
            for header in [("content-length", len(content)), *headers]:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content * (self.command != "HEAD"))

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    with running(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as port:
        yield f"http://127.0.0.1:{port}"


def completion(text):
    return 200, json.dumps({"choices": [{"message": {"content": text}}]}).encode()
