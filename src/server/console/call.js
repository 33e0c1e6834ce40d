// One call: an ordinary Realtime session, which also asks for Antiphon's extensions.

import { explain, sentence } from "./dom.js";
import { Stopwatch } from "./latency.js";
import * as notice from "./notice.js";
import * as settings from "./settings.js";
import * as socket from "./socket.js";
import { Sound } from "./sound.js";
import * as turns from "./turns.js";
import * as webrtc from "./webrtc.js";

/** @typedef {Record<string, any>} ServerEvent */
/**
 * What a transport is given.
 * @typedef {object} Line
 * @property {string} query
 * @property {Sound} sound
 * @property {Promise<MediaStream | undefined>} microphone
 * @property {AbortSignal} signal Aborted when the call ends.
 * @property {(event: ServerEvent) => void} receive
 * @property {(reason?: string) => void} lose
 */
/**
 * What a transport gives back.
 * @typedef {object} Link
 * @property {(event: object) => void} send
 * @property {() => number} backlog The bytes that have not left yet.
 * @property {() => boolean} isPlaying
 * @property {() => void} stopPlaying
 */

/** A data channel carries 256 KiB in one message, and the server repeats each item in an event. */
const MAX_TEXT_BYTES = 200_000;

/** @param {string} text */
const fits = (text) => new Blob([JSON.stringify(text)]).size <= MAX_TEXT_BYTES;
/** @param {string} markdown */
const withoutEmphasis = (markdown) => markdown.replaceAll("**", "");

export class Call {
  sound = new Sound();
  isOpen = false;
  #stopwatch = new Stopwatch(this.sound);
  #life = new AbortController();
  #onChange;
  /** @type {Link | undefined} */
  #link;
  #sentSettings = "";
  #items = 0;
  #isHearing = false;
  #isAnswering = false;
  /** A server that refuses a call says why just before it closes. @type {string | undefined} */
  #lastError;

  /** @param {() => void} onChange Called when it opens, and when it ends. */
  constructor(onChange) {
    this.#onChange = onChange;
    const { signal } = this.#life;
    const microphone = this.sound.listen().catch((error) => {
      if (!signal.aborted) notice.show("microphone", `There is no microphone, but you can write. ${explain(error)}`);
      return undefined;
    });
    const connecting = (settings.usesWebRtc() ? webrtc : socket).connect({
      query: "extensions=1&speak_first=1",
      sound: this.sound,
      microphone,
      signal,
      receive: (event) => signal.aborted || this.#receive(event),
      lose: (reason) => this.end(reason ?? this.#lastError ?? (this.isOpen ? "The connection was lost." : "The call could not be connected.")),
    });
    connecting.then((link) => (this.#link = link)).catch((error) => this.end(explain(error)));
  }

  get hasEnded() {
    return this.#life.signal.aborted;
  }

  get status() {
    if (!this.isOpen) return "Connecting";
    if (this.#isHearing) return "Hearing you";
    if (this.#link?.isPlaying()) return "Speaking";
    return this.#isAnswering ? "Thinking" : "Listening";
  }

  end(problem = "") {
    if (this.hasEnded) return;
    this.#life.abort();
    this.sound.close();
    turns.settle();
    notice.clear("microphone");
    notice.show("call", problem);
    this.#onChange();
  }

  /** Sends them only if they have changed. */
  sendSettings() {
    const session = settings.session();
    const text = JSON.stringify(session);
    if (!this.isOpen || text === this.#sentSettings) return;
    if (!fits(session.instructions ?? "")) return notice.show("call", "Those instructions are too long to send.");
    this.#sentSettings = text;
    this.#link?.send({ type: "session.update", session });
  }

  /** Says whether it was sent. @param {string} text */
  ask(text) {
    if (!fits(text)) {
      notice.show("call", "That message is too long to send.");
      return false;
    }
    this.#link?.send({ type: "output_audio_buffer.clear" });
    this.#beginTurn();
    turns.write(this.#add({ type: "input_text", text }), "user", text);
    this.#link?.send({ type: "response.create" });
    this.#stopwatch.messageSent();
    return true;
  }

  /** It joins the conversation at once, so that it is encoded while the question is being asked. @param {string} url */
  attach(url) {
    notice.clear("call");
    turns.showPicture(this.#add({ type: "input_image", image_url: url }), url);
  }

  /** @param {string} url */
  showFrame(url) {
    // On a slow link the voice matters more.
    if (!this.#link || this.#link.backlog() > url.length) return;
    this.#link.send({ type: "input_audio_buffer.append", video_frames: [url.split(",")[1]] });
  }

  endVideo() {
    this.#link?.send({ type: "antiphon.video.end" });
  }

  /** Gives the id of the user's new item. @param {object} part */
  #add(part) {
    const id = `item_${++this.#items}`;
    this.#link?.send({ type: "conversation.item.create", item: { id, type: "message", role: "user", content: [part] } });
    return id;
  }

  #beginTurn() {
    notice.clear("call");
    this.#link?.stopPlaying();
    this.sendSettings();
  }

  /** @param {ServerEvent} event */
  #receive(event) {
    this.#lastError = event.type === "error" ? sentence(event.error.message) : undefined;
    switch (event.type) {
      case "session.created":
        this.isOpen = true;
        this.sendSettings();
        turns.clear();
        return this.#onChange();
      case "input_audio_buffer.speech_started":
        this.#isHearing = true;
        this.#beginTurn();
        return turns.write(event.item_id, "user", "");
      case "input_audio_buffer.speech_stopped":
        this.#isHearing = false;
        return this.#stopwatch.speechEnded();
      case "conversation.item.input_audio_transcription.delta":
        return turns.write(event.item_id, "user", event.delta);
      case "conversation.item.input_audio_transcription.completed":
        return event.transcript ? undefined : turns.remove(event.item_id);
      case "conversation.item.input_audio_transcription.failed":
        return turns.fail(event.item_id, "user", sentence(event.error.message));
      case "response.created":
        this.#isAnswering = true;
        return this.#stopwatch.replyOpened(event.response.metadata?.antiphon !== "remark");
      case "response.output_item.added":
        return turns.write(event.item.id, "assistant", "");
      case "response.output_audio_transcript.delta":
      case "response.output_text.delta":
        return turns.write(event.item_id, "assistant", withoutEmphasis(event.delta));
      case "response.output_audio.delta":
      case "output_audio_buffer.started":
        return this.#stopwatch.audioCame();
      case "response.done":
        return this.#finishReply(event);
      case "antiphon.response.cut":
        return turns.cut(event.item_id, withoutEmphasis(event.heard));
      case "error":
        return notice.show("call", sentence(event.error.message));
    }
  }

  /** @param {ServerEvent} done */
  async #finishReply({ response, antiphon_latency_ms }) {
    this.#isAnswering = false;
    const itemId = response.output[0]?.id ?? response.id;
    if (response.status === "failed") turns.fail(itemId, "assistant", sentence(response.status_details.error.message));
    const latency = await this.#stopwatch.replyDone(antiphon_latency_ms);
    if (latency) turns.annotate(itemId, latency);
  }
}
