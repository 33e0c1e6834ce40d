// Requests to the server, which fail in words that can be shown.

import * as key from "./key.js";

const PATIENCE_MS = 10_000;

/**
 * Gives the body of the answer.
 * @param {string} path
 * @param {{ method?: string, headers?: Record<string, string>, body?: string }} options
 * @returns {Promise<string>}
 */
export async function request(path, options = {}) {
  const offered = key.current();
  const headers = offered ? { ...options.headers, Authorization: `Bearer ${offered}` } : options.headers;
  let response, body;
  try {
    response = await fetch(path, { ...options, headers, signal: AbortSignal.timeout(PATIENCE_MS) });
    body = await response.text();
  } catch (cause) {
    throw new Error("The server does not answer.", { cause });
  }
  if (response.ok) {
    key.accept();
    return body;
  }
  if (response.status !== 401) throw new Error(refusal(body) ?? `The server answered with status ${response.status}.`);
  if (key.current() !== offered) return request(path, options);
  key.ask();
  throw new Error(offered ? "That key was refused." : "This server needs an API key.");
}

/**
 * A proxy's refusal is not JSON.
 * @param {string} body
 * @returns {string | undefined}
 */
function refusal(body) {
  try {
    return JSON.parse(body).error.message;
  } catch {
    return undefined;
  }
}
