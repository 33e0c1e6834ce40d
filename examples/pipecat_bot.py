"""A Pipecat bot that hears, thinks and speaks with Antiphon, for one caller.

    pip install 'pipecat-ai[openai]'
    python examples/pipecat_bot.py

Connect a Pipecat client with the WebSocket transport to ws://127.0.0.1:8765. An argument names another port.
ANTIPHON_URL and ANTIPHON_API_KEY name another server and its key.
"""

import asyncio
import os
import sys

from pipecat.frames.frames import LLMRunFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import (
    AssistantTurnStoppedMessage,
    LLMContextAggregatorPair,
    UserTurnMessageAddedMessage,
)
from pipecat.serializers.protobuf import ProtobufFrameSerializer
from pipecat.services.openai.realtime import events
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.transports.websocket.server import SingleClientWebsocketServerParams, SingleClientWebsocketServerTransport
from pipecat.workers.runner import WorkerRunner


async def main(port: str = "8765") -> None:
    # Any other transport fits the same pipeline.
    params = SingleClientWebsocketServerParams(
        audio_in_enabled=True, audio_out_enabled=True, serializer=ProtobufFrameSerializer()
    )
    transport = SingleClientWebsocketServerTransport(params, host="127.0.0.1", port=int(port))

    # The caller's words reach the context only if they are asked for.
    audio = events.AudioConfiguration(input=events.AudioInput(transcription=events.InputAudioTranscription()))
    antiphon = OpenAIRealtimeLLMService(
        base_url=os.environ.get("ANTIPHON_URL", "ws://127.0.0.1:8000/v1/realtime"),
        api_key=os.environ.get("ANTIPHON_API_KEY", "unused"),
        settings=OpenAIRealtimeLLMService.Settings(session_properties=events.SessionProperties(audio=audio)),
    )
    opening = {"role": "user", "content": "Describe in two sentences what a voice assistant does."}
    user, assistant = LLMContextAggregatorPair(LLMContext([opening]))
    worker = PipelineWorker(Pipeline([transport.input(), user, antiphon, transport.output(), assistant]))

    @transport.event_handler("on_websocket_ready")
    async def announce(*_: object) -> None:
        print(f"Waiting for a caller at ws://127.0.0.1:{port}", flush=True)

    @transport.event_handler("on_client_connected")
    async def speak_first(*_: object) -> None:
        await worker.queue_frame(LLMRunFrame())

    @transport.event_handler("on_client_disconnected")
    async def hang_up(*_: object) -> None:
        await worker.cancel()

    @user.event_handler("on_user_turn_message_added")
    async def heard(_: object, message: UserTurnMessageAddedMessage) -> None:
        print(f"user: {message.content}", flush=True)

    @assistant.event_handler("on_assistant_turn_stopped")
    async def said(_: object, message: AssistantTurnStoppedMessage) -> None:
        print(f"assistant{' (interrupted)' if message.interrupted else ''}: {message.content}", flush=True)

    runner = WorkerRunner()
    await runner.add_workers(worker)
    await runner.run()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
