// The settings form, which the browser keeps between visits.

import { find } from "./dom.js";

const fields = {
  transport: find("transport", HTMLSelectElement),
  voice: find("voice", HTMLSelectElement),
  captions: find("captions", HTMLSelectElement),
  detection: find("detection", HTMLSelectElement),
  instructions: find("instructions", HTMLTextAreaElement),
};
const [anyVoice] = fields.voice.options;

/** @param {HTMLSelectElement | HTMLTextAreaElement} field */
function restore(field) {
  const kept = localStorage.getItem(field.id);
  const isOffered = field instanceof HTMLTextAreaElement || [...field.options].some(({ value }) => value === kept);
  if (kept !== null && isOffered) field.value = kept;
}

for (const field of Object.values(fields)) {
  restore(field);
  field.addEventListener("input", () => localStorage.setItem(field.id, field.value));
}

export const usesWebRtc = () => fields.transport.value === "webrtc";

/** A call keeps the connection that it began with. @param {boolean} isInCall */
export function lockTransport(isInCall) {
  fields.transport.disabled = isInCall;
}

/** @param {string[]} voices */
export function offerVoices(voices) {
  // Replacing them would close the list under the user's hand.
  if (String([...fields.voice.options].slice(1).map(({ value }) => value)) === String(voices)) return;
  fields.voice.replaceChildren(anyVoice, ...voices.map((voice) => new Option(voice)));
  restore(fields.voice);
}

/** As `session.update` takes them. */
export function session() {
  const input = { transcription: { delay: fields.captions.value || null }, turn_detection: { type: fields.detection.value } };
  return { type: "realtime", instructions: fields.instructions.value || null, audio: { input, output: { voice: fields.voice.value } } };
}
