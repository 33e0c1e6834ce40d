// A call over WebRTC. Audio travels as tracks, and the server paces each reply and cuts it by itself.

import { request } from "./http.js";

/** How long a connection may take to open, or to mend itself. A browser by itself waits far longer. */
const PATIENCE_MS = 10_000;

/** @param {import("./call.js").Line} line @returns {Promise<import("./call.js").Link>} */
export async function connect({ query, sound, microphone, signal, receive, lose }) {
  const stream = await microphone;
  signal.throwIfAborted();
  const peer = new RTCPeerConnection();
  signal.addEventListener("abort", () => peer.close());
  peer.addTransceiver(stream?.getAudioTracks()[0] ?? "audio");

  // Chromium decodes a remote track only while an element plays it.
  const speaker = Object.assign(new Audio(), { autoplay: true });
  signal.addEventListener("abort", () => (speaker.srcObject = null));
  peer.ontrack = ({ track }) => {
    speaker.srcObject = new MediaStream([track]);
    sound.context.createMediaStreamSource(speaker.srcObject).connect(sound.reply.input);
  };

  let deadline = 0;
  peer.onconnectionstatechange = () => {
    clearTimeout(deadline);
    if (peer.connectionState === "failed") lose();
    else if (peer.connectionState !== "connected") deadline = setTimeout(lose, PATIENCE_MS);
  };

  let isPlaying = false;
  const channel = peer.createDataChannel("oai-events");
  channel.onclose = () => lose();
  channel.onmessage = ({ data }) => {
    const event = JSON.parse(data);
    if (event.type.startsWith("output_audio_buffer.")) isPlaying = event.type === "output_audio_buffer.started";
    receive(event);
  };

  // The server learns the page's address from its first packet, so the offer need not wait for candidates.
  await peer.setLocalDescription();
  const offer = { method: "POST", headers: { "Content-Type": "application/sdp" }, body: peer.localDescription?.sdp };
  await peer.setRemoteDescription({ type: "answer", sdp: await request(`v1/realtime/calls?${query}`, offer) });

  return {
    send: (event) => channel.readyState === "open" && channel.send(JSON.stringify(event)),
    backlog: () => channel.bufferedAmount,
    isPlaying: () => isPlaying,
    stopPlaying() {},
  };
}
