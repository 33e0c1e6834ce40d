// The console: its controls, and what it knows of the server.

import { Call } from "./call.js";
import { announce, explain, find } from "./dom.js";
import { request } from "./http.js";
import * as key from "./key.js";
import * as notice from "./notice.js";
import * as picture from "./picture.js";
import * as scroll from "./scroll.js";
import * as settings from "./settings.js";
import * as video from "./video.js";

const POLL_MS = 2000;
const DOUBLE_CLICK_MS = 500;
/** Each new wording of the instructions costs the thinker a prefill, so they wait for a pause in the typing. */
const TYPING_PAUSE_MS = 400;
const SOURCES = /** @type {const} */ (["camera", "screen"]);

const callButton = find("call", HTMLButtonElement);
const message = find("message", HTMLInputElement);
const file = find("file", HTMLInputElement);

/** @type {Call | undefined} */
let call;
let canSee = false;
let lastPress = -Infinity;
let typingTimer = 0;

function showControls() {
  callButton.textContent = call ? "Hang up" : "Start talking";
  callButton.classList.toggle("live", Boolean(call));
  settings.lockTransport(Boolean(call));
  find("composer", HTMLFieldSetElement).disabled = !call?.isOpen;
  find("attach", HTMLElement).hidden = find("sources", HTMLElement).hidden = !canSee;
  for (const source of SOURCES) {
    Object.assign(find(source, HTMLButtonElement), { disabled: !call?.isOpen, ariaPressed: String(video.source() === source) });
  }
}

function showActivity() {
  find("microphone-level", HTMLElement).style.setProperty("--level", String(call?.sound.caller.level ?? 0));
  find("voice-level", HTMLElement).style.setProperty("--level", String(call?.sound.reply.level ?? 0));
  announce(find("status", HTMLElement), call?.status ?? "Not connected");
  if (call) requestAnimationFrame(showActivity);
}

async function describeServer() {
  try {
    const [model] = JSON.parse(await request("v1/models")).data;
    announce(find("model", HTMLElement), model.id);
    canSee = model.sees;
    settings.offerVoices(model.voices);
    notice.clear("server");
  } catch (error) {
    notice.show("server", explain(error));
  }
  showControls();
}

async function watchServer() {
  await describeServer();
  setTimeout(watchServer, POLL_MS);
}

function followCall() {
  if (call?.hasEnded) {
    call = undefined;
    video.stop();
  }
  showControls();
  describeServer();
}

/** @param {MouseEvent} click */
function toggleCall({ detail: clicks, timeStamp }) {
  // Not every browser counts taps.
  if (clicks > 1 || timeStamp - lastPress < DOUBLE_CLICK_MS) return;
  lastPress = timeStamp;
  if (call) return call.end();
  key.take();
  notice.clear("call");
  call = new Call(followCall);
  showControls();
  showActivity();
}

/** @param {video.Source} source */
function toggleVideo(source) {
  if (video.source() === source) return video.stop();
  const onEnd = () => {
    call?.endVideo();
    showControls();
  };
  notice.clear("call");
  video.start(source, (frame) => call?.showFrame(frame), onEnd).catch((error) => notice.show("call", `There is no video. ${explain(error)}`));
  showControls();
}

/** @param {SubmitEvent} submission */
async function sendMessage(submission) {
  submission.preventDefault();
  const text = message.value.trim();
  if (!text) return;
  message.value = "";
  await video.ready();
  if (call?.ask(text)) scroll.toEnd();
  else message.value ||= text;
}

/** @param {FileList | null | undefined} files */
async function attach(files) {
  if (!files?.length) return;
  if (!call?.isOpen) return notice.show("call", "Start talking first, and then attach the picture.");
  try {
    for (const one of [...files]) {
      const url = await picture.read(one);
      call?.attach(url);
      scroll.toEnd();
    }
  } catch (error) {
    notice.show("call", explain(error));
  }
}

callButton.onclick = toggleCall;
for (const source of SOURCES) find(source, HTMLElement).onclick = () => toggleVideo(source);
// Phones cannot share their screens.
find("screen", HTMLElement).hidden = !navigator.mediaDevices?.getDisplayMedia;
find("writing", HTMLFormElement).onsubmit = sendMessage;

find("attach", HTMLElement).onclick = () => file.click();
// Emptied, so that the same file can be chosen again.
file.onchange = () => attach(file.files).then(() => (file.value = ""));
document.onpaste = ({ clipboardData }) => attach(clipboardData?.files);
document.ondragover = document.ondrop = (drag) => {
  if (!drag.dataTransfer?.types.includes("Files")) return;
  // The browser would leave the page, and so the call, to show the file.
  drag.preventDefault();
  if (drag.type === "drop") attach(drag.dataTransfer.files);
};

find("settings", HTMLFormElement).oninput = () => {
  clearTimeout(typingTimer);
  typingTimer = setTimeout(() => call?.sendSettings(), TYPING_PAUSE_MS);
};
const settingsButton = find("show-settings", HTMLElement);
settingsButton.onclick = () => (settingsButton.ariaExpanded = String(document.body.classList.toggle("shows-settings")));

key.onSubmit(describeServer);
watchServer();
