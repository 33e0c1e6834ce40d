// How loud a sound has lately been.

const PERIOD_MS = 20;
const MEMORY_MS = 10_000;
/** Under this a reply has not begun, whatever a codec's hiss. */
const AUDIBLE = 0.003;

export class Meter {
  /** Oldest first. @type {{ at: number, rms: number }[]} */
  #readings = [];
  /** @type {((at: number) => void) | undefined} */
  #onSound;
  #timer = setInterval(() => this.#read(), PERIOD_MS);

  /** @param {AudioContext} context */
  constructor(context) {
    this.input = new AnalyserNode(context, { fftSize: 512 });
  }

  #read() {
    const samples = new Float32Array(this.input.fftSize);
    this.input.getFloatTimeDomainData(samples);
    const [at, rms] = [performance.now(), Math.hypot(...samples) / Math.sqrt(samples.length)];
    this.#readings.push({ at, rms });
    if (this.#readings.length > MEMORY_MS / PERIOD_MS) this.#readings.shift();
    if (rms < AUDIBLE) return;
    this.#onSound?.(at);
    this.#onSound = undefined;
  }

  /** From 0 to 1. */
  get level() {
    return Math.min(1, 8 * (this.#readings.at(-1)?.rms ?? 0));
  }

  /** When a voice last stood out from the room: within 26 dB of its peak, and 10 dB over the quietest tenth. */
  lastVoice() {
    const sorted = this.#readings.map(({ rms }) => rms).sort((a, b) => a - b);
    const threshold = Math.max(sorted[sorted.length - 1] / 20, 3 * sorted[Math.floor(sorted.length / 10)]);
    return this.#readings.filter(({ rms }) => rms > threshold).at(-1)?.at;
  }

  /** When the next sound is heard. Only the latest to ask is told. @returns {Promise<number>} */
  nextSound() {
    return new Promise((resolve) => (this.#onSound = resolve));
  }

  close() {
    clearInterval(this.#timer);
  }
}
