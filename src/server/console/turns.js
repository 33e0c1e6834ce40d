// The conversation on the page.

import { element, find } from "./dom.js";
import { following } from "./scroll.js";

/** @typedef {"user" | "assistant"} Role */

const list = find("turns", HTMLElement);
/** By item id. @type {Map<string, { bubble: HTMLElement, words: HTMLElement }>} */
const turns = new Map();

/**
 * @param {string} itemId
 * @param {Role} role
 */
function turnOf(itemId, role) {
  const known = turns.get(itemId);
  if (known) return known;
  const words = element("span", "words");
  const turn = { bubble: list.appendChild(element("li", role, words)), words };
  turns.set(itemId, turn);
  return turn;
}

export function clear() {
  following(() => list.replaceChildren());
  turns.clear();
}

/** Takes away the turns that are still waiting for their first word. */
export function settle() {
  for (const [itemId, { bubble }] of turns) if (!bubble.textContent && !bubble.querySelector("img")) remove(itemId);
}

/**
 * @param {string} itemId
 * @param {Role} role
 * @param {string} text
 */
export function write(itemId, role, text) {
  following(() => {
    const { words } = turnOf(itemId, role);
    if (text) words.append(words.textContent ? text : text.trimStart());
  });
}

/**
 * @param {string} itemId
 * @param {string} url
 */
export function showPicture(itemId, url) {
  following(() => turnOf(itemId, "user").bubble.replaceChildren(Object.assign(new Image(), { src: url, alt: "Your picture" })));
}

/**
 * @param {string} itemId
 * @param {Role} role
 * @param {string} reason
 */
export function fail(itemId, role, reason) {
  following(() => turnOf(itemId, role).bubble.append(element("p", "failure", reason)));
}

/**
 * @param {string} itemId
 * @param {HTMLElement} note
 */
export function annotate(itemId, note) {
  following(() => turns.get(itemId)?.bubble.append(note));
}

/** @param {string} itemId */
export function remove(itemId) {
  following(() => turns.get(itemId)?.bubble.remove());
  turns.delete(itemId);
}

/**
 * Strikes out what was written but never heard.
 * @param {string} itemId
 * @param {string} heard
 */
export function cut(itemId, heard) {
  const words = turns.get(itemId)?.words;
  if (!words) return;
  const unheard = (words.textContent ?? "").slice(heard.length);
  following(() => {
    words.textContent = heard;
    words.after(element("del", "", unheard), element("span", "badge", "cut off"));
  });
}
