// The operator's page: reads /metrics every second, and says which stage takes the most of its devices' time.

import { announce, element, explain, find } from "./dom.js";
import { request } from "./http.js";
import * as key from "./key.js";

const WINDOW_MS = 10_000;
/** Below this share of the time, no stage keeps another caller waiting for long. */
const BUSY = 0.25;
/** @type {Record<string, string>} */
const ADVICE = {
  hearing: "Take a smaller hearing.model, raise hearing.batch, or give hearing a GPU of its own.",
  sight: "Send fewer frames, or give sight a GPU of its own. It yields to speech, so answers about pictures suffer first.",
  thinker: "Keep thinker.batch at the number of callers, shorten replies and history, or give the thinker a GPU.",
  talker: "Take a voice of lower quality, or raise talker.workers with compute.devices.",
  code2wav: "Take a voice of lower quality, or raise code2wav.workers with compute.devices.",
};

const [verdict, advice, figureList, stageRows] = ["verdict", "advice", "figures", "stages"].map((id) => find(id, HTMLElement));
/** On a narrow screen each figure carries its column's heading. */
const headings = [...document.querySelectorAll("thead th")].slice(2).map(({ textContent }) => textContent ?? "");

/** Each series by its name without the prefix, and after a space its one label. @typedef {Map<string, number>} Series */
/** @type {{ at: number, series: Series }[]} */
let samples = [];

/** @param {string} text @returns {Series} */
function parse(text) {
  const lines = text.matchAll(/^(?:antiphon_)?(\w+)(?:\{\w+="(\w+)"\})? (\S+)$/gm);
  return new Map([...lines].map(([, name, label, value]) => [label ? `${name} ${label}` : name, Number(value)]));
}

/** @param {string} name */
const latest = (name) => samples[samples.length - 1].series.get(name) ?? 0;
/** @param {string} name */
const growth = (name) => latest(name) - (samples[0].series.get(name) ?? 0);
/** @param {string} name @param {string} label */
const mean = (name, label) => growth(`${name}_sum ${label}`) / growth(`${name}_count ${label}`);
/** @param {number} value */
const figure = (value, unit = "", digits = 0) => (Number.isFinite(value) ? value.toFixed(digits) + unit : "none");
/** @param {string} name */
const labelled = (name) => [...samples[samples.length - 1].series.keys()].filter((own) => own.startsWith(`${name} `));

function show() {
  const seconds = (samples[samples.length - 1].at - samples[0].at) / 1000;
  const stages = Object.keys(ADVICE).filter((stage) => latest(`stage_slots ${stage}`));
  /** @param {string} stage */
  const share = (stage) => Math.min(1, growth(`step_seconds_sum ${stage}`) / seconds / latest(`stage_slots ${stage}`) || 0);
  const [busiest] = [...stages].sort((a, b) => share(b) - share(a));
  const isLoaded = busiest && share(busiest) >= BUSY;
  const idle = stages.length ? "No stage is a bottleneck" : "Loading the models";
  announce(verdict, isLoaded ? `The bottleneck is ${busiest}` : idle);
  announce(advice, isLoaded ? ADVICE[busiest] : "");

  const rows = stages.map((stage) => {
    const bar = element("i", "");
    bar.style.setProperty("--share", String(share(stage)));
    const cells = [
      figure(latest(`queue_depth ${stage}`)),
      figure(mean("batch_size", stage), "", 1),
      figure(1000 * mean("step_seconds", stage), " ms", 1),
      figure(growth(`missed_deadlines_total ${stage}`)),
      figure(latest(`worker_restarts_total ${stage}`)),
    ].map((text) => element("td", "", text));
    cells.forEach((cell, column) => (cell.dataset.label = headings[column]));
    const computing = element("td", "", bar, figure(100 * share(stage), "%"));
    return element("tr", isLoaded && stage === busiest ? "bottleneck" : "", element("th", "", stage), computing, ...cells);
  });
  stageRows.replaceChildren(...rows);

  const pages = labelled("kv_pages").reduce((sum, name) => sum + latest(name), 0);
  const figures = {
    Sessions: figure(latest("sessions")),
    Talking: `${latest("sessions_talking")} of ${latest("talking_limit")}`,
    "First sound, mean": figure(1000 * mean("latency_seconds", "first_audio"), " ms"),
    Stalls: figure(growth("playback_stalls_total")),
    Refusals: figure(labelled("refusals_total").reduce((sum, name) => sum + growth(name), 0)),
    "KV cache in use": figure(100 * (1 - latest("kv_pages free") / pages), "%"),
    Memory: figure(latest("process_resident_memory_bytes") / 1e6, " MB"),
  };
  figureList.replaceChildren(...Object.entries(figures).map(([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value))));
}

async function measure() {
  try {
    const sample = { series: parse(await request("metrics")), at: performance.now() };
    // A counter falls only when the server has started again.
    const hasRestarted = samples.length > 0 && [...sample.series].some(([name, value]) => /_(total|count)\b/.test(name) && value < latest(name));
    samples = [...samples.filter(({ at }) => !hasRestarted && sample.at - at <= WINDOW_MS), sample];
    show();
  } catch (error) {
    samples = [];
    announce(verdict, explain(error).slice(0, -1));
    for (const stale of [advice, figureList, stageRows]) stale.replaceChildren();
  }
  verdict.classList.toggle("failed", samples.length === 0);
}

async function poll() {
  await measure();
  setTimeout(poll, 1000);
}

key.onSubmit(measure);
poll();
