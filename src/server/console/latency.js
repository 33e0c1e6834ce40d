// How long the caller waits: from their last word, or their message, to the first sound of the reply.

import { element } from "./dom.js";

/** The server's part, from when it knew that the turn was over. @typedef {{ heard: number, first_token: number | null, first_audio: number | null }} Stages */

export class Stopwatch {
  #sound;
  /** The question that no reply has taken up yet. @type {{ at: number, isSpoken: boolean } | undefined} */
  #question;
  /** @type {{ at: number, isSpoken: boolean, sounded?: Promise<number> } | undefined} */
  #reply;

  /** @param {import("./sound.js").Sound} sound */
  constructor(sound) {
    this.#sound = sound;
  }

  /** The server can tell this only after a pause, so the microphone's meter says when it was. */
  speechEnded() {
    const at = this.#sound.caller.lastVoice();
    this.#question = at === undefined ? undefined : { at, isSpoken: true };
  }

  messageSent() {
    this.#question = { at: performance.now(), isSpoken: false };
  }

  /** @param {boolean} isAnswer Nobody waits for a remark. */
  replyOpened(isAnswer) {
    this.#reply = isAnswer ? this.#question : undefined;
    if (isAnswer) this.#question = undefined;
  }

  /** Any sound before this is the end of the last reply. */
  audioCame() {
    if (this.#reply) this.#reply.sounded ??= this.#sound.reply.nextSound();
  }

  /**
   * Gives the reply's figures once it is heard, if anyone waited for it.
   * @param {Stages} stages
   */
  async replyDone({ heard, first_token, first_audio }) {
    if (!this.#reply || first_audio === null) return undefined;
    // Over WebRTC a short reply can be done before it begins to play.
    this.audioCame();
    const { at, isSpoken, sounded } = this.#reply;
    const total = Number(await sounded) - at + 1000 * (this.#sound.context.outputLatency || 0);
    const token = first_token ?? heard;
    return chart(total, [
      ["waiting", isSpoken ? "pause and delivery" : "delivery", Math.max(0, total - first_audio)],
      ["hearing", "hearing and sight", heard],
      ["thinking", "first token", token - heard],
      ["speaking", "first clause, spoken", first_audio - token],
    ]);
  }
}

/**
 * @param {number} total
 * @param {[className: string, label: string, ms: number][]} parts
 */
function chart(total, parts) {
  const bar = element("div", "bar");
  for (const [className, , ms] of parts) bar.appendChild(element("i", className)).style.flex = `${ms} 0 4px`;
  const labels = parts.map(([className, label, ms]) => element("span", className, `${label} ${Math.round(ms)} ms`));
  return element("div", "latency", bar, element("b", "", `${Math.round(total)} ms to first sound`), ...labels);
}
