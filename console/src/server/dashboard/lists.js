// The three lists, with their tabs, filters and pages. The scheduler searches and sorts; this shows one page.

import { h } from "./dom.js";
import {
  STAGES, hashFor, age, requests, badge, memory, mesosLink, nodeLink, number, podName, sandboxLink, shares, stages, sum,
  tone,
} from "./parts.js";

export const PAGE = 50;

const none = () => h("span.faint", "–");
const clipped = (text) => h("span.clip", { title: text }, text);

/** A column is `[heading, class, sort key, function that renders a cell]`. */
const NAME = ["Pod", "name", "name", (pod) =>
  h("a.row.clip", { href: hashFor({ pod: podName(pod) }), title: podName(pod), "data-key": podName(pod) },
    h("span.faint", `${pod.namespace}/`), pod.name)];
const AGE = ["Age", "narrow", "age", (pod, { time }) => (pod.since ? age(pod.since, time) : none())];

export const LISTS = {
  pods: {
    title: "Pods",
    count: ({ pods }) => sum(Object.values(pods)),
    empty: "The scheduler has no pods.",
    columns: [
      NAME,
      ["State", "state", "state", (pod) => badge(pod.state)],
      ["Why", "wide", "cause", (pod) => pod.cause !== "running" && clipped(pod.message)],
      ["Node", "node", "node", (pod) => (pod.task ? nodeLink(pod.task.node, { class: "clip" }) : none())],
      ["Task", "task", null, task],
      ["Start", "start", "start", (pod) => stages(pod.start) ?? none()],
      ["Restarts", "restarts", "restarts", (pod) => pod.restarts || h("span.faint", "0")],
      AGE,
    ],
  },
  pending: {
    title: "Pending",
    count: ({ pods }) => pods.pending ?? 0,
    empty: "No pod is waiting for an agent.",
    columns: [
      NAME,
      ["Cause", "cause", "cause", (pod) => h("span.badge.caution", pod.cause)],
      ["Reason and fix", "wide", null, (pod) => [h("p.two-lines", pod.message), h("p.two-lines.faint", pod.fixes[0])]],
      ["Asks", "asks", "asks", requests],
      AGE,
    ],
  },
  agents: {
    title: "Agents",
    count: ({ agentStates }) => sum(Object.values(agentStates)),
    empty: "The master lists no agents.",
    columns: [
      ["Node", "name", "name", (agent) => nodeLink(agent.node, { class: "row clip", "data-key": agent.id })],
      ["State", "state", "state", agentState],
      ["CPU", "share", "cpus", (agent) => shares(agent.resources.cpus, number)],
      ["Memory", "share", "mem", (agent) => shares(agent.resources.mem, memory)],
      ["Pods", "narrow", "pods", (agent) => number(agent.pods)],
      ["Executor", "executor", "executor", executor],
      ["Agent", "task", null, (agent, { framework }) => {
        const short = agent.id.split("-").pop();
        return h("code", { title: agent.id }, mesosLink(framework, ["agents", agent.id], short) ?? short);
      }],
    ],
  },
};

/** Shows only the attempt: the rest of a task's ID is the pod's name and UID. */
function task(pod, { framework }) {
  if (!pod.task) return none();
  const attempt = pod.task.id.split(".").at(-2);
  return h("code", { title: pod.task.id }, sandboxLink(framework, pod.task, attempt) ?? attempt);
}

function agentState({ state, notReady }) {
  return state === "active" && notReady ? h("span", { title: notReady }, badge("unready")) : badge(state);
}

function executor(agent) {
  return agent.executor ? clipped(agent.executorVersion ?? "unknown") : none();
}

export function tabs(response, { list, q }) {
  return Object.entries(LISTS).map(([name, { title, count }]) =>
    h("a", { href: hashFor({ list: name, q }, {}), "aria-current": name === list && "page" },
      title, h("span.count", number(count(response)))));
}

export function groups(response, { list, group }) {
  const counts = Object.entries({ ...(group && { [group]: 0 }), ...response.groups });
  return counts.sort(([a], [b]) => a.localeCompare(b)).map(([name, count]) =>
    h("a.chip",
      { href: hashFor({ group: name === group ? "" : name, offset: 0 }), "aria-current": name === group && "true" },
      h(`i.${tone(list === "pending" ? "pending" : name)}`), name, h("span.count", number(count))));
}

export function table(response, { list, sort, q, group }) {
  const { columns, empty } = LISTS[list];
  const heading = ([text, kind, column]) => {
    const order = column && (sort === column ? "ascending" : sort === `-${column}` ? "descending" : null);
    const next = { ascending: `-${column}`, descending: "" }[order] ?? column;
    return h(`th.${kind}`, { scope: "col", "aria-sort": order },
      column ? h("a", { href: hashFor({ sort: next, offset: 0 }) }, text) : text);
  };
  const rows = response.rows.map((row) =>
    h("tr", columns.map(([, kind, , cell]) => h(`td.${kind}`, cell(row, response)))));
  const nothing = h("tr", h("td.nothing", { colspan: columns.length }, q || group ? "Nothing matches." : empty));
  return [h("thead", h("tr", columns.map(heading))), h("tbody", rows.length > 0 ? rows : nothing)];
}

export function pager({ offset, matched, rows }, { list }) {
  if (matched === 0) return [];
  const step = (id, text, to, possible) => h("a", { id, href: possible && hashFor({ offset: to }) }, text);
  return [
    h("span", `${number(offset + 1)}–${number(offset + rows.length)} of ${number(matched)}`),
    list === "pods" && h("ul.legend", h("li", "Start:"), STAGES.map(([stage, label]) =>
      h("li", { title: label }, h(`i.stage-${stage}`), stage))),
    matched > rows.length && [
      step("previous", "‹ Previous", Math.max(0, offset - PAGE), offset > 0),
      step("next", "Next ›", offset + PAGE, offset + rows.length < matched),
    ],
  ];
}
