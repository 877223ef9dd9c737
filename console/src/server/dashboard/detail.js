// One pod, as `mesolet why` shows it, but without the kubelet's events.

import { h } from "./dom.js";
import { STAGES, age, requests, badge, duration, nodeLink, podName, sandboxLink, stages, tone } from "./parts.js";

export function missing(name, cause) {
  return [h("h2", { id: "detail-name" }, name), h("p.diagnosis.done", cause)];
}

export function detail({ pod, timeline }, { framework, time }) {
  const { task, start } = pod;
  const field = (name, ...value) => value[0] && [h("dt", name), h("dd", ...value)];
  return [
    h("h2", { id: "detail-name" }, h("span.faint", `${pod.namespace}/`), pod.name),
    h("p.lead", badge(pod.state), h("code.faint", `mesolet why ${podName(pod)}`)),
    h(`div.diagnosis.${tone(pod.state)}`,
      h("p", h("strong", pod.message)),
      h("ul", pod.fixes.map((fix) => h("li", withCode(fix))))),
    h("dl.facts",
      field("Asks", requests(pod)),
      field("Holds", task?.holds && requests(task.holds)),
      field("Age", pod.since && age(pod.since, time)),
      field("Restarts", pod.restarts > 0 && String(pod.restarts)),
      field("Node", task && nodeLink(task.node)),
      field("Address", task?.ip),
      field("Task", task && h("code", task.id), " ", h("span.faint", task?.state ?? "ended")),
      field("Executor", task?.executor && h("code", task.executor), " ", sandboxLink(framework, task, "sandbox")),
      field("Start", stages(start), h("ul.legend.tall", STAGES.filter(([stage]) => start[stage] !== null).map(
        ([stage, label]) => h("li", h(`i.stage-${stage}`), `${duration(start[stage])} `, h("span.faint", label)))))),
    h("h3", "Timeline"),
    timeline.length === 0 ? h("p.faint", "Nothing has happened to it since this scheduler began to lead.") :
      h("ol.timeline", timeline.map((entry) => h(entry.warning ? "li.warning" : "li",
        h("time.faint", { datetime: entry.time, title: entry.time }, `${age(entry.time, time)} ago`),
        h("div",
          h("strong", entry.reason),
          entry.count > 1 && h("span.count", `${entry.count} times`),
          h("p", entry.container && `${entry.container}: `, entry.message))))),
  ];
}

/** Renders the text between backticks as code. */
function withCode(text) {
  return text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));
}
