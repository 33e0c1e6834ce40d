// Runs on the audio thread, and posts the microphone in packets of 20 ms.

const PACKET = 480;

// The type checker's libraries do not describe a worklet's globals.
const worklet = /** @type {{ AudioWorkletProcessor: new () => { port: MessagePort }, registerProcessor: Function }} */ (
  /** @type {unknown} */ (globalThis)
);

class Capture extends worklet.AudioWorkletProcessor {
  packet = new Int16Array(PACKET);
  filled = 0;

  /** @param {Float32Array[][]} inputs */
  process(inputs) {
    for (const sample of inputs[0][0] ?? []) {
      this.packet[this.filled++] = Math.max(-1, Math.min(1, sample)) * 32767;
      if (this.filled === PACKET) {
        this.port.postMessage(this.packet);
        this.filled = 0;
      }
    }
    return true;
  }
}

worklet.registerProcessor("capture", Capture);
