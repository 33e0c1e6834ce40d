// Keeps the end of the conversation in view, unless the reader has scrolled up.

import { find } from "./dom.js";

const SLACK_PX = 8;

const list = find("turns", HTMLElement);
const button = find("latest", HTMLButtonElement);
let [isFollowing, lastTop] = [true, 0];

function noteScrolling() {
  if (list.scrollHeight - list.scrollTop - list.clientHeight <= SLACK_PX) isFollowing = true;
  else if (list.scrollTop < lastTop) isFollowing = false;
  lastTop = list.scrollTop;
  button.hidden = isFollowing;
}

export function toEnd() {
  list.scrollTop = list.scrollHeight;
  noteScrolling();
}

/** @param {() => void} change */
export function following(change) {
  // The event for the reader's latest scrolling may not have come yet.
  noteScrolling();
  change();
  if (isFollowing) toEnd();
}

list.onscroll = noteScrolling;
button.onclick = toEnd;
new ResizeObserver(() => isFollowing && toEnd()).observe(list);
