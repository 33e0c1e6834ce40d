"""The baseline: faster-whisper, llama-server and Piper, as just enough of a Realtime server to answer a commit.

It streams the reply, and speaks each clause as soon as it is written. Usage: baseline.py PORT LLAMA_SERVER_URL
"""

import base64
import json
import re
import sys
import urllib.request
from collections.abc import Iterator

import numpy as np
from peers import Recogniser, Speaker
from websockets.sync.server import ServerConnection, serve

RATE = 24_000


class Baseline:
    def __init__(self, llama: str) -> None:
        self.llama, self.recogniser, self.speaker = llama, Recogniser(), Speaker()

    def clauses(self, session: dict, question: str) -> Iterator[str]:
        messages = [{"role": "system", "content": session["instructions"]}, {"role": "user", "content": question}]
        body = {"messages": messages, "max_tokens": session["max_output_tokens"], "temperature": 0, "stream": True}
        unspoken = ""
        with urllib.request.urlopen(f"{self.llama}/v1/chat/completions", json.dumps(body).encode()) as stream:
            for line in stream:
                if line.startswith(b"data: {"):
                    unspoken += json.loads(line[6:])["choices"][0]["delta"].get("content") or ""
                    *complete, unspoken = re.split(r"(?<=[,.:;?!])(?=\s)(?=.*\S)", unspoken)
                    yield from complete
        yield unspoken

    def converse(self, socket: ServerConnection) -> None:
        def send(kind: str, **fields: object) -> None:
            socket.send(json.dumps({"type": kind, **fields}))

        session, audio, question = {}, bytearray(), ""
        for event in map(json.loads, socket):
            if event["type"] == "session.update":
                session = event["session"]
                send("session.updated", session=session)
            elif event["type"] == "input_audio_buffer.append":
                audio += base64.b64decode(event["audio"])
            elif event["type"] == "input_audio_buffer.commit":
                question, audio = self.recogniser.transcribe(np.frombuffer(audio, "<i2") / 32768, RATE), bytearray()
                send("conversation.item.input_audio_transcription.completed", transcript=question)
            elif event["type"] == "response.create":
                for clause in filter(str.strip, self.clauses(session, question)):
                    sound = (self.speaker.say(clause, RATE).clip(-1, 1) * 32767).astype("<i2")
                    send("response.output_audio_transcript.delta", delta=clause)
                    send("response.output_audio.delta", delta=base64.b64encode(sound.tobytes()).decode())
                send("response.done", response={"status": "completed"})


if __name__ == "__main__":
    with serve(Baseline(sys.argv[2]).converse, "127.0.0.1", int(sys.argv[1])) as server:
        server.serve_forever()
