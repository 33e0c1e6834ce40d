// A call over a WebSocket. Audio travels in events, so the page plays each reply and says where it was cut.

import { request } from "./http.js";
import { Player } from "./player.js";

const GOING_AWAY = 1001;

/** @param {import("./call.js").Line} line @returns {Promise<import("./call.js").Link>} */
export async function connect({ query, sound, microphone, signal, receive, lose }) {
  // A browser cannot set a WebSocket's headers, and a subprotocol is no place for the key itself.
  const secret = JSON.parse(await request("v1/realtime/client_secrets", { method: "POST" })).value;
  signal.throwIfAborted();
  const url = new URL(`v1/realtime?${query}`, location.href);
  url.protocol = url.protocol.replace("http", "ws");
  const socket = new WebSocket(url, ["realtime", `openai-insecure-api-key.${secret}`]);
  signal.addEventListener("abort", () => socket.close());

  const player = new Player(sound.reply.input);
  sound.reply.input.connect(sound.context.destination);
  socket.onclose = ({ code }) => lose(code === GOING_AWAY ? "The server was stopped, so the call has ended." : undefined);
  socket.onmessage = ({ data }) => {
    const event = JSON.parse(data);
    if (event.type === "response.output_audio.delta") player.play(event.item_id, event.delta);
    receive(event);
  };

  /** @param {object} event */
  const send = (event) => socket.readyState === WebSocket.OPEN && socket.send(JSON.stringify(event));
  microphone
    .then((stream) => stream && capture(sound, (audio) => send({ type: "input_audio_buffer.append", audio })))
    .catch(() => lose("This browser could not capture the microphone."));

  return {
    send,
    backlog: () => socket.bufferedAmount,
    isPlaying: () => player.isPlaying,
    stopPlaying() {
      const stopped = player.stop();
      if (stopped) send({ type: "conversation.item.truncate", item_id: stopped.itemId, content_index: 0, audio_end_ms: stopped.playedMs });
    },
  };
}

/**
 * @param {import("./sound.js").Sound} sound
 * @param {(audio: string) => void} send
 */
async function capture({ context, caller }, send) {
  await context.audioWorklet.addModule(new URL("capture.js", import.meta.url));
  const node = new AudioWorkletNode(context, "capture", { numberOfOutputs: 0 });
  node.port.onmessage = ({ data }) => send(btoa(String.fromCharCode(...new Uint8Array(data.buffer))));
  caller.input.connect(node);
}
