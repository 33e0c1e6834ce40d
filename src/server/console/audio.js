// The microphone and the speaker, both as base64 PCM at 24 kHz.

const RATE = 24000;

export class Sound {
  context = new AudioContext({ sampleRate: RATE, latencyHint: "interactive" });
  speaker = new AnalyserNode(this.context, { fftSize: 512 });
  microphone = new AnalyserNode(this.context, { fftSize: 512 });
  /** @type {MediaStream | undefined} */
  stream;
  /** @type {Set<{ source: AudioBufferSourceNode, itemId: string, start: number, offset: number }>} */
  chunks = new Set();
  /** The latest item: how much of it is queued, and when that ends. */
  queued = { itemId: "", length: 0, end: 0 };

  constructor() {
    this.speaker.connect(this.context.destination);
  }

  /** @param {(audio: string) => void} send */
  async listen(send) {
    if (!navigator.mediaDevices) throw new Error("A browser lends its microphone only to HTTPS pages and localhost.");
    this.stream = await navigator.mediaDevices.getUserMedia({ audio: { echoCancellation: true, channelCount: 1 } });
    await this.context.audioWorklet.addModule(new URL("capture.js", import.meta.url));
    const capture = new AudioWorkletNode(this.context, "capture", { numberOfOutputs: 0 });
    capture.port.onmessage = ({ data }) => send(btoa(String.fromCharCode(...new Uint8Array(data.buffer))));
    this.context.createMediaStreamSource(this.stream).connect(this.microphone).connect(capture);
  }

  /**
   * @param {string} itemId
   * @param {string} audio
   */
  play(itemId, audio) {
    const samples = new Int16Array(Uint8Array.from(atob(audio), (letter) => letter.charCodeAt(0)).buffer);
    const buffer = this.context.createBuffer(1, samples.length, RATE);
    buffer.getChannelData(0).set(Float32Array.from(samples, (sample) => sample / 32768));
    const source = new AudioBufferSourceNode(this.context, { buffer });
    const start = Math.max(this.queued.end, this.context.currentTime + 0.02);
    const chunk = { source, itemId, start, offset: this.queued.itemId === itemId ? this.queued.length : 0 };
    this.queued = { itemId, length: chunk.offset + buffer.duration, end: start + buffer.duration };
    this.chunks.add(chunk);
    source.onended = () => this.chunks.delete(chunk);
    source.connect(this.speaker);
    source.start(start);
  }

  /** Falls silent, and says how far it had come in what it was playing. */
  stop() {
    const [playing] = this.chunks;
    for (const { source } of this.chunks) source.stop();
    this.chunks.clear();
    this.queued.end = 0;
    if (!playing) return undefined;
    const seconds = playing.offset + Math.max(0, this.context.currentTime - playing.start);
    return { itemId: playing.itemId, playedMs: Math.round(seconds * 1000) };
  }

  close() {
    for (const track of this.stream?.getTracks() ?? []) track.stop();
    if (this.context.state !== "closed") this.context.close();
  }
}

/**
 * From 0 to 1.
 * @param {AnalyserNode} analyser
 */
export function level(analyser) {
  const samples = new Float32Array(analyser.fftSize);
  analyser.getFloatTimeDomainData(samples);
  return Math.min(1, 8 * Math.sqrt(samples.reduce((sum, sample) => sum + sample * sample, 0) / samples.length));
}
