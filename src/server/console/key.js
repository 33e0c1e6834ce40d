// The API key, which is asked for when the server wants one and kept only as long as the tab.

import { find } from "./dom.js";

const form = find("unlock", HTMLFormElement);
const field = find("key", HTMLInputElement);

export const current = () => sessionStorage.getItem("key");

/** Takes whatever has been typed. A header can hold only printable ASCII. */
export function take() {
  if (!form.hidden) sessionStorage.setItem("key", field.value.replace(/[^!-~]/g, ""));
}

export function ask() {
  if (!form.hidden) return;
  form.hidden = false;
  field.focus();
}

export function accept() {
  form.hidden = true;
  field.value = "";
}

/** @param {() => void} retry */
export function onSubmit(retry) {
  form.onsubmit = (submission) => {
    submission.preventDefault();
    take();
    retry();
  };
}
