// The camera or a shared screen, as a JPEG twice a second.

import { find } from "./dom.js";
import { encode } from "./picture.js";

/** @typedef {"camera" | "screen"} Source */

const PERIOD_MS = 500;
/** How long a question waits for a first frame. */
const PATIENCE_MS = 10_000;

const preview = find("preview", HTMLVideoElement);
/** @type {{ source: Source, life: AbortController, firstFrame: Promise<unknown> } | undefined} */
let shown;

/** What is being sent or about to be, if anything is. */
export const source = () => shown?.source;

/** Waits until a source that has just been turned on has sent a frame, or has failed to. */
export const ready = () => Promise.race([shown?.firstFrame.catch(() => {}), new Promise((resolve) => setTimeout(resolve, PATIENCE_MS))]);

/**
 * @param {Source} source
 * @param {(frame: string) => void} send
 * @param {() => void} onEnd Called however it ends.
 */
export async function start(source, send, onEnd) {
  stop();
  const life = new AbortController();
  life.signal.addEventListener("abort", () => {
    [shown, preview.srcObject, preview.hidden] = [undefined, null, true];
    onEnd();
  });
  shown = { source, life, firstFrame: film(source, send, life) };
  try {
    await shown.firstFrame;
  } catch (error) {
    if (life.signal.aborted) return;
    life.abort();
    throw error;
  }
}

export function stop() {
  shown?.life.abort();
}

/**
 * Returns once the first frame has been sent.
 * @param {Source} source
 * @param {(frame: string) => void} send
 * @param {AbortController} life
 */
async function film(source, send, life) {
  const devices = navigator.mediaDevices;
  if (!devices) throw new Error("A browser shows video only to HTTPS pages and localhost.");
  // A phone is pointed at things with its back camera.
  const stream = await (source === "camera" ? devices.getUserMedia({ video: { facingMode: "environment" } }) : devices.getDisplayMedia());
  const [track] = stream.getVideoTracks();
  if (life.signal.aborted) return track.stop();
  life.signal.addEventListener("abort", () => track.stop());
  track.onended = () => life.abort();
  [preview.srcObject, preview.hidden] = [stream, false];
  await preview.play();
  life.signal.throwIfAborted();

  const sendFrame = () => preview.videoWidth && send(encode(preview, preview.videoWidth, preview.videoHeight));
  const timer = setInterval(sendFrame, PERIOD_MS);
  life.signal.addEventListener("abort", () => clearInterval(timer));
  sendFrame();
}
