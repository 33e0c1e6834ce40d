// The console: an ordinary Realtime client, which also asks for Antiphon's extensions.

import { Sound, level } from "./audio.js";
import * as key from "./key.js";
import * as turns from "./turns.js";
import * as video from "./video.js";

const SOURCES = /** @type {const} */ (["camera", "screen"]);

/** @param {string} id */
const find = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));

/** @type {{ socket: WebSocket, sound: Sound, isSpeaking: boolean, isAnswering: boolean } | undefined} */
let call;

/** @param {string} markdown */
const withoutEmphasis = (markdown) => markdown.replaceAll("**", "");

/** @param {object} event */
function send(event) {
  if (call?.socket.readyState === WebSocket.OPEN) call.socket.send(JSON.stringify(event));
}

/** @param {string} message */
function fail(message) {
  find("status").textContent = message;
  find("status").className = "failed";
}

function sendSettings() {
  const input = { transcription: { delay: find("captions").value || null }, turn_detection: { type: find("detection").value } };
  const audio = { input, output: { voice: find("voice").value } };
  send({ type: "session.update", session: { type: "realtime", instructions: find("instructions").value || null, audio } });
}

function stopPlaying() {
  const stopped = call?.sound.stop();
  if (!stopped) return;
  send({ type: "conversation.item.truncate", item_id: stopped.itemId, content_index: 0, audio_end_ms: stopped.playedMs });
}

/** @param {Record<string, any>} event */
function receive(event) {
  if (!call) return;
  switch (event.type) {
    case "input_audio_buffer.speech_started":
      call.isSpeaking = true;
      find("status").className = "";
      stopPlaying();
      return turns.write(event.item_id, "user", "");
    case "input_audio_buffer.speech_stopped":
      call.isSpeaking = false;
      return;
    case "conversation.item.input_audio_transcription.delta":
      return turns.write(event.item_id, "user", event.delta);
    case "conversation.item.input_audio_transcription.completed":
      return event.transcript ? undefined : turns.remove(event.item_id);
    case "response.output_item.added":
      call.isAnswering = true;
      return turns.write(event.item.id, "assistant", "");
    case "response.output_audio_transcript.delta":
    case "response.output_text.delta":
      return turns.write(event.item_id, "assistant", withoutEmphasis(event.delta));
    case "response.output_audio.delta":
      return call.sound.play(event.item_id, event.delta);
    case "response.done":
      call.isAnswering = false;
      if (event.response.status === "failed") fail(event.response.status_details.error.message);
      return turns.showLatency(event.response.output[0].id, event.antiphon_latency_ms);
    case "antiphon.response.cut":
      return turns.cut(event.item_id, withoutEmphasis(event.heard));
    case "error":
      return fail(event.error.message);
  }
}

function draw() {
  find("microphone-level").style.setProperty("--level", String(call ? level(call.sound.microphone) : 0));
  find("voice-level").style.setProperty("--level", String(call ? level(call.sound.speaker) : 0));
  let status = "Not connected";
  if (call?.isSpeaking) status = "Hearing you";
  else if (call?.sound.chunks.size) status = "Speaking";
  else if (call) status = call.isAnswering ? "Thinking" : "Listening";
  if (!find("status").className && find("status").textContent !== status) find("status").textContent = status;
  requestAnimationFrame(draw);
}

function showCall() {
  find("call").textContent = call ? "Hang up" : "Start talking";
  find("call").classList.toggle("live", Boolean(call));
  find("message").disabled = !call;
  for (const source of SOURCES) {
    find(source).disabled = !call;
    find(source).ariaPressed = String(video.source() === source);
  }
}

/** @param {"camera" | "screen"} source */
async function toggleVideo(source) {
  /** @param {string} frame */
  const sendFrame = (frame) => {
    // On a slow link the voice matters more.
    if (call && call.socket.bufferedAmount < frame.length) send({ type: "input_audio_buffer.append", video_frames: [frame] });
  };
  try {
    if (video.source() === source) video.stop();
    else await video.start(source, sendFrame, showCall);
  } catch (error) {
    fail(`No video. ${/** @type {Error} */ (error).message}`);
  }
  if (!call) video.stop();
  showCall();
}

function hangUp() {
  call?.socket.close();
  call?.sound.close();
  video.stop();
  call = undefined;
  showCall();
}

/** @param {string[]} subprotocols */
async function start(subprotocols) {
  const url = new URL("v1/realtime?extensions=1&speak_first=1", location.href);
  url.protocol = url.protocol.replace("http", "ws");
  const own = { socket: new WebSocket(url, subprotocols), sound: new Sound(), isSpeaking: false, isAnswering: false };
  call = own;
  own.socket.onopen = sendSettings;
  own.socket.onmessage = ({ data }) => call === own && receive(JSON.parse(data));
  own.socket.onclose = ({ reason }) => {
    if (call !== own) return;
    hangUp();
    fail(reason || "The connection was lost.");
  };
  find("status").className = "";
  turns.clear();
  showCall();
  try {
    await own.sound.listen((audio) => send({ type: "input_audio_buffer.append", audio }));
  } catch (error) {
    if (call === own) fail(`No microphone, but you can write. ${/** @type {Error} */ (error).message}`);
  }
  // The caller may have hung up while the browser was asking for the microphone.
  if (call !== own) own.sound.close();
}

async function dial() {
  find("call").disabled = true;
  await key.subprotocols().then((offers) => void start(offers), (error) => fail(error.message));
  find("call").disabled = false;
}

/** @param {SubmitEvent} submission */
function sendMessage(submission) {
  submission.preventDefault();
  const [text, id] = [find("message").value.trim(), `item_${Date.now()}`];
  if (!text) return;
  find("message").value = "";
  send({ type: "output_audio_buffer.clear" });
  stopPlaying();
  send({ type: "conversation.item.create", item: { id, type: "message", role: "user", content: [{ type: "input_text", text }] } });
  send({ type: "response.create" });
  turns.write(id, "user", text);
}

async function describeServer() {
  const response = await key.request("v1/models");
  if (!response.ok) {
    find("model").textContent = response.status === 503 ? "Loading the models" : (await response.json()).error.message;
    setTimeout(describeServer, 1000);
    return;
  }
  const [model] = (await response.json()).data;
  find("model").textContent = model.id;
  find("sources").hidden = !model.sees;
  for (const voice of model.voices) find("voice").append(new Option(voice));
}

find("call").onclick = () => (call ? hangUp() : dial());
for (const source of SOURCES) find(source).onclick = () => toggleVideo(source);
find("settings").onchange = sendSettings;
find("writing").onsubmit = sendMessage;
describeServer();
draw();
