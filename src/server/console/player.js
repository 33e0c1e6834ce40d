// Plays replies that come as base64 PCM, and knows how much of each has been heard.

export class Player {
  /** @type {Set<{ source: AudioBufferSourceNode, itemId: string, start: number, offset: number }>} */
  #chunks = new Set();
  /** The latest item: how much of it is queued, and when that ends. */
  #queued = { itemId: "", length: 0, end: 0 };
  #output;

  /** @param {AudioNode} output */
  constructor(output) {
    this.#output = output;
  }

  get isPlaying() {
    return this.#chunks.size > 0;
  }

  /**
   * @param {string} itemId
   * @param {string} audio
   */
  play(itemId, audio) {
    const { context } = this.#output;
    const samples = new Int16Array(Uint8Array.from(atob(audio), (letter) => letter.charCodeAt(0)).buffer);
    const buffer = context.createBuffer(1, samples.length, context.sampleRate);
    buffer.getChannelData(0).set(Float32Array.from(samples, (sample) => sample / 32768));
    const source = new AudioBufferSourceNode(context, { buffer });
    const start = Math.max(this.#queued.end, context.currentTime + 0.02);
    const chunk = { source, itemId, start, offset: this.#queued.itemId === itemId ? this.#queued.length : 0 };
    this.#queued = { itemId, length: chunk.offset + buffer.duration, end: start + buffer.duration };
    this.#chunks.add(chunk);
    source.onended = () => this.#chunks.delete(chunk);
    source.connect(this.#output);
    source.start(start);
  }

  /** Falls silent, and says how far it had come in what it was playing. */
  stop() {
    const [playing] = this.#chunks;
    for (const { source } of this.#chunks) source.stop();
    this.#chunks.clear();
    this.#queued.end = 0;
    if (!playing) return undefined;
    const seconds = playing.offset + Math.max(0, this.#output.context.currentTime - playing.start);
    return { itemId: playing.itemId, playedMs: Math.round(seconds * 1000) };
  }
}
