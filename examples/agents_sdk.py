"""An agent of OpenAI's Agents SDK that answers a spoken question from its tool, and saves the spoken answer.

    pip install openai-agents
    python examples/agents_sdk.py question.wav answer.wav

The question is a WAV file of 16-bit mono at 24 kHz, such as "What is the weather in Paris?".
ANTIPHON_URL and ANTIPHON_API_KEY name another server and its key.
"""

import asyncio
import os
import sys
import wave

from agents import function_tool, set_tracing_disabled
from agents.realtime import RealtimeAgent, RealtimeModelConfig, RealtimeRunner

RATE = 24_000


@function_tool
def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    print(f"[looking up {city}]")
    return f"It is foggy in {city}."


async def main(question: str, answer: str) -> None:
    with wave.open(question) as recording:
        if recording.getparams()[:3] != (1, 2, RATE):
            sys.exit(f"convert it first: ffmpeg -i {question} -ac 1 -ar {RATE} converted.wav")
        speech = recording.readframes(recording.getnframes())

    # Traces would go to OpenAI.
    set_tracing_disabled(True)
    agent = RealtimeAgent(name="Assistant", instructions="Answer in one short sentence.", tools=[get_weather])
    antiphon = RealtimeModelConfig(
        url=os.environ.get("ANTIPHON_URL", "ws://127.0.0.1:8000/v1/realtime"),
        api_key=os.environ.get("ANTIPHON_API_KEY", "unused"),
    )
    sound = bytearray()
    async with await RealtimeRunner(agent).run(model_config=antiphon) as session:
        # A microphone would go on sending after the question, and the pause is what ends the turn.
        await session.send_audio(speech + bytes(4 * RATE))
        async for event in session:
            if event.type == "audio":
                sound += event.audio.data
            elif event.type == "raw_model_event" and event.data.type == "transcript_delta":
                print(event.data.delta, end="", flush=True)
            elif event.type == "error":
                sys.exit(str(event.error))
            # The response that calls a tool is silent, and the answer comes in the next.
            elif event.type == "agent_end" and sound:
                print()
                break

    with wave.open(answer, "wb") as reply:
        reply.setparams((1, 2, RATE, 0, "NONE", ""))
        reply.writeframes(sound)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
