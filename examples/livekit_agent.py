"""A LiveKit agent that hears, thinks and speaks with Antiphon.

    pip install livekit-agents livekit-plugins-openai
    lk agent console examples/livekit_agent.py                  # with this machine's microphone
    python -m livekit.agents start examples/livekit_agent.py    # in the rooms of the server at LIVEKIT_URL

ANTIPHON_URL and ANTIPHON_API_KEY name another server and its key.
"""

import os

from livekit.agents import Agent, AgentServer, AgentSession, JobContext
from livekit.plugins.openai.realtime import RealtimeModel

# The host is that of its health check.
server = AgentServer(host="127.0.0.1")


@server.rtc_session()
async def converse(job: JobContext) -> None:
    antiphon = RealtimeModel(
        base_url=os.environ.get("ANTIPHON_URL", "ws://127.0.0.1:8000/v1/realtime"),
        api_key=os.environ.get("ANTIPHON_API_KEY", "unused"),
    )
    # Antiphon finds the turns, so LiveKit needs no detector of its own, and calls no hosted one.
    session = AgentSession(llm=antiphon, vad=None, turn_handling={"turn_detection": "realtime_llm"})
    await session.start(Agent(instructions="You are a helpful voice assistant."), room=job.room)
    session.generate_reply(user_input="Describe in two sentences what a voice assistant does.")
