// The fields in the header, and the cards above the list.

import { h } from "./dom.js";
import { hashFor, age, bar, memory, mesosLink, number, shares, sum, tone } from "./parts.js";

export function identity({ framework, leader, time }) {
  const field = (name, title, ...value) => h("div", { title }, h("dt", name), h("dd", ...value));
  const master = mesosLink(framework, ["frameworks", framework.id], framework.master) ?? framework.master;
  return [
    field("Framework", framework.id, framework.name),
    field("Role", null, framework.role),
    field("Master", framework.mesosVersion && `Mesos ${framework.mesosVersion}`, master),
    field("Leader", `Leading for ${age(leader.since, time)}`, `${leader.host}, ${leader.version}`),
  ];
}

export function cards({ pods, resources, agentStates, activity }) {
  const states = Object.entries(pods).sort(([, a], [, b]) => b - a);
  const agents = sum(Object.values(agentStates));
  const swatch = (kind, label) => h("li", h(`i.${kind}`), label);
  return [
    h("div.card",
      title("Pods", number(sum(Object.values(pods)))),
      bar(states.map(([state, count]) => [tone(state), count, `${count} ${state}`])),
      h("ul.legend", states.map(([state, count]) =>
        swatch(tone(state),
          h("a", { href: hashFor({ list: "pods", group: state }, {}) }, `${number(count)} ${state}`))))),
    h("div.card",
      title("Allocated", `${number(agents)} ${agents === 1 ? "agent" : "agents"}`),
      h("dl.allocation",
        h("dt", "CPU"), h("dd", shares(resources.cpus, number)),
        h("dt", "Memory"), h("dd", shares(resources.mem, memory))),
      h("ul.legend", swatch("ours", "mesolet"), swatch("others", "other frameworks"), swatch("free", "free"))),
    chart("Offers", "offers", activity),
    chart("Launches", "launches", activity),
  ];
}

function title(name, value) {
  return h("div.title", h("h2", name), h("strong", value));
}

function chart(name, field, { stepSeconds, steps }) {
  const counts = steps.map((step) => step[field]);
  const [peak, minutes] = [Math.max(...counts), (steps.length * stepSeconds) / 60];
  const label = `${name} in the last ${minutes} minutes: at most ${number(peak)} in ${stepSeconds} s`;
  const column = (count, index) => h(count > 0 ? "span.some" : "span", {
    style: `height: ${(100 * count) / Math.max(peak, 1)}%`,
    title: `${number(count)}, ${(counts.length - 1 - index) * stepSeconds} s ago`,
  });
  return h("div.card",
    title(name, number(sum(counts))),
    h(`div.chart.${field}`, { role: "img", "aria-label": label }, counts.map(column)),
    h("div.axis", h("span", `${minutes} min ago`), h("span", peak > 0 && `peak ${number(peak)}`), h("span", "now")));
}
