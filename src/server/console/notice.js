// What is wrong just now. Only the gravest problem is shown, and it goes when its cause does.

import { announce, find } from "./dom.js";

const banner = find("notice", HTMLElement);
/** Gravest first. */
const problems = { server: "", call: "", microphone: "" };

/**
 * @param {keyof problems} topic
 * @param {string} message
 */
export function show(topic, message) {
  // Whatever ended a call while the server was away is over too.
  if (topic === "server" && problems.server && !message) problems.call = "";
  problems[topic] = message;
  announce(banner, Object.values(problems).find(Boolean) ?? "");
}

/** @param {keyof problems} topic */
export const clear = (topic) => show(topic, "");
