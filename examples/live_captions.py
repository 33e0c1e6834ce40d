"""Prints live captions for the sound on its standard input, with a line for each turn.

    pip install 'openai[realtime]'
    ffmpeg -v error -re -i lecture.mp4 -f s16le -ac 1 -ar 24000 - | python examples/live_captions.py

The sound is 16-bit mono at 24 kHz, with no header. An argument names another server.
"""

import base64
import sys
import threading

from openai import OpenAI
from openai.resources.realtime.realtime import RealtimeConnection

SECOND = 2 * 24_000


def send_sound(connection: RealtimeConnection) -> None:
    while sound := sys.stdin.buffer.read(SECOND // 10):
        connection.input_audio_buffer.append(audio=base64.b64encode(sound).decode())
    # A pause ends the last turn. The server confirms the clear only after it has heard everything before it.
    connection.input_audio_buffer.append(audio=base64.b64encode(bytes(SECOND)).decode())
    connection.input_audio_buffer.clear()


def main(url: str = "ws://127.0.0.1:8000/v1") -> None:
    client = OpenAI(api_key="unused", websocket_base_url=url)
    with client.realtime.connect(extra_query={"intent": "transcription"}) as connection:
        threading.Thread(target=send_sound, args=[connection], daemon=True).start()
        open_turns, has_ended = 0, False
        for event in connection:
            if event.type == "input_audio_buffer.committed":
                open_turns += 1
            elif event.type == "conversation.item.input_audio_transcription.delta":
                print(event.delta, end="", flush=True)
            elif event.type == "conversation.item.input_audio_transcription.completed":
                print(flush=True)
                open_turns -= 1
            elif event.type == "input_audio_buffer.cleared":
                has_ended = True
            elif event.type == "error" or event.type == "conversation.item.input_audio_transcription.failed":
                sys.exit(event.error.message)
            if has_ended and not open_turns:
                break


if __name__ == "__main__":
    main(*sys.argv[1:])
