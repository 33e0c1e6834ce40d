// A call's microphone and speaker.

import { Meter } from "./meter.js";

export class Sound {
  /** At the rate of the Realtime API's PCM, so that the browser does all the resampling. */
  context = new AudioContext({ sampleRate: 24000, latencyHint: "interactive" });
  caller = new Meter(this.context);
  reply = new Meter(this.context);
  /** @type {MediaStream | undefined} */
  #microphone;
  #isClosed = false;

  /** Gives the microphone, which from then on feeds the caller's meter. */
  async listen() {
    if (!navigator.mediaDevices) throw new Error("A browser lends its microphone only to HTTPS pages and localhost.");
    this.#microphone = await navigator.mediaDevices.getUserMedia({ audio: { echoCancellation: true, channelCount: 1 } });
    // The caller may have hung up while the browser was asking.
    if (this.#isClosed) return void this.#release();
    this.context.createMediaStreamSource(this.#microphone).connect(this.caller.input);
    return this.#microphone;
  }

  #release() {
    for (const track of this.#microphone?.getTracks() ?? []) track.stop();
  }

  close() {
    this.#isClosed = true;
    this.#release();
    this.caller.close();
    this.reply.close();
    this.context.close();
  }
}
