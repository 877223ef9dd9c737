// What the overview, the lists and the detail share: the view in the URL, formatting, bars and badges.

import { h } from "./dom.js";

const TONES = {
  running: "good", active: "good", succeeded: "done",
  pending: "caution", unready: "caution", draining: "caution", deactivated: "caution",
  failing: "bad", failed: "bad", unreachable: "bad", disconnected: "bad",
  starting: "busy", stopping: "busy",
};

export const STAGES = [
  ["offer", "waiting for an offer"],
  ["executor", "reaching the executor"],
  ["containers", "volumes, images and containers"],
  ["ready", "becoming ready"],
];

/** The whole view is in the URL's fragment, so every control is a link. */
export function currentView() {
  return { list: "pods", ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
}

export function hashFor(changes, from = currentView()) {
  return `#${new URLSearchParams(Object.entries({ ...from, ...changes }).filter(([, value]) => value))}`;
}

export const podName = (pod) => `${pod.namespace}/${pod.name}`;
export const number = (value) => value.toLocaleString("en-US", { maximumFractionDigits: 3 });
export const sum = (values) => values.reduce((all, value) => all + value, 0);
export const tone = (state) => (Object.hasOwn(TONES, state) ? TONES[state] : "done");
export const badge = (state) => h(`span.badge.${tone(state)}`, state);
export const requests = (pod) => `${number(pod.cpus)} CPU, ${memory(pod.mem)}`;

export function memory(mebibytes) {
  const power = mebibytes < 1024 ? 0 : mebibytes < 1024 ** 2 ? 1 : 2;
  return `${number(Math.round((mebibytes / 1024 ** power) * 10) / 10)} ${["MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  return seconds < 60 ? `${seconds.toFixed(1)} s` : `${(seconds / 60).toFixed(1)} min`;
}

/** `now` comes from the scheduler, so a wrong clock in the browser does not matter. */
export function age(since, now) {
  const seconds = Math.max(0, (Date.parse(now) - Date.parse(since)) / 1000);
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "m"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.floor(seconds / size)}${unit}`;
}

/** Each part is `[class, amount, text]`. */
export function bar(parts) {
  const label = parts.map(([, , text]) => text).join(", ");
  const whole = sum(parts.map(([, amount]) => amount));
  const shown = parts.filter(([, amount]) => amount > 0);
  return h("div.bar", { role: "img", "aria-label": label, title: label },
    shown.map(([kind, amount]) => h(`span.${kind}`, { style: `flex-grow: ${(100 * amount) / whole}` })));
}

export function shares({ total, mesolet, others, free }, format) {
  return h("div.shares",
    bar([
      ["ours", mesolet, `mesolet ${format(mesolet)}`],
      ["others", others, `other frameworks ${format(others)}`],
      ["free", free, `free ${format(free)}`],
    ]),
    h("span.figure", format(mesolet + others), h("span.faint", ` / ${format(total)}`)));
}

export function stages(start) {
  const finished = STAGES.filter(([stage]) => start[stage] !== null);
  if (finished.length === 0) return null;
  return h("div.shares.stages",
    bar(finished.map(([stage, text]) => [`stage-${stage}`, start[stage], `${text} ${duration(start[stage])}`])),
    h("span.figure", duration(sum(finished.map(([stage]) => start[stage])))));
}

/** A page of the Mesos UI, or nothing if there is none. */
export function mesosLink({ mesosUi }, path, text, attributes = {}) {
  if (!/^https?:\/\//.test(mesosUi ?? "")) return null;
  const href = `${mesosUi}/#/${path.map(encodeURIComponent).join("/")}`;
  return h("a.outside", { href, target: "_blank", rel: "noreferrer", ...attributes }, text);
}

export function sandboxLink(framework, task, text) {
  if (!task?.executor) return null;
  const path = ["agents", task.agent, "frameworks", framework.id, "executors", task.executor, "browse"];
  return mesosLink(framework, path, text, { title: `The sandbox of ${task.id}` });
}

export function nodeLink(node, attributes = {}) {
  const href = hashFor({ list: "pods", q: `node:${node}` }, {});
  return h("a", { href, title: `The pods on ${node}`, ...attributes }, node);
}
