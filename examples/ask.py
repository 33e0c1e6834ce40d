"""Asks a question aloud with the official SDK, and saves the spoken answer.

    pip install 'openai[realtime]'
    python examples/ask.py question.wav answer.wav

The question is a WAV file of 16-bit mono at 24 kHz. A third argument names another server.
"""

import base64
import sys
import wave

from openai import OpenAI


def main(question: str, answer: str, url: str = "ws://127.0.0.1:8000/v1") -> None:
    with wave.open(question) as recording:
        if recording.getparams()[:3] != (1, 2, 24_000):
            sys.exit(f"convert it first: ffmpeg -i {question} -ac 1 -ar 24000 converted.wav")
        speech = recording.readframes(recording.getnframes())

    client = OpenAI(api_key="unused", websocket_base_url=url)
    with client.realtime.connect(model="antiphon") as connection, wave.open(answer, "wb") as reply:
        reply.setparams((1, 2, 24_000, 0, "NONE", ""))
        # The server hears where the question ends, and answers by itself.
        connection.input_audio_buffer.append(audio=base64.b64encode(speech).decode())
        for event in connection:
            if event.type == "response.output_audio.delta":
                reply.writeframes(base64.b64decode(event.delta))
            elif event.type == "response.output_audio_transcript.delta":
                print(event.delta, end="", flush=True)
            elif event.type == "error":
                sys.exit(event.error.message)
            elif event.type == "response.done":
                print()
                break


if __name__ == "__main__":
    main(*sys.argv[1:])
