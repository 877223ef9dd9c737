// The header's facts, and the cards above the list.

import { h } from "./dom.js";
import { address, age, bar, memory, mesosLink, number, shares, sum, tone } from "./parts.js";

export function identity({ framework, leader, time }) {
  const fact = (name, title, ...value) => h("div", { title }, h("dt", name), h("dd", ...value));
  const master = mesosLink(framework, ["frameworks", framework.id], framework.master) ?? framework.master;
  return [
    fact("Framework", framework.id, framework.name),
    fact("Role", null, framework.role),
    fact("Master", framework.mesosVersion && `Mesos ${framework.mesosVersion}`, master),
    fact("Leader", `Leading for ${age(leader.since, time)}`, `${leader.host}, ${leader.version}`),
  ];
}

export function cards({ pods, resources, agentStates, activity }) {
  const states = Object.entries(pods).sort(([, a], [, b]) => b - a);
  const agents = sum(Object.values(agentStates));
  const key = (kind, words) => h("li", h(`i.${kind}`), words);
  return [
    h("div.card",
      title("Pods", number(sum(Object.values(pods)))),
      bar(states.map(([state, count]) => [tone(state), count, `${count} ${state}`])),
      h("ul.legend", states.map(([state, count]) =>
        key(tone(state), h("a", { href: address({ list: "pods", group: state }, {}) }, `${number(count)} ${state}`))))),
    h("div.card",
      title("Allocated", `${number(agents)} ${agents === 1 ? "agent" : "agents"}`),
      h("dl.allocation",
        h("dt", "CPU"), h("dd", shares(resources.cpus, number)),
        h("dt", "Memory"), h("dd", shares(resources.mem, memory))),
      h("ul.legend", key("ours", "mesolet"), key("others", "other frameworks"), key("free", "free"))),
    chart("Offers", "offers", activity),
    chart("Launches", "launches", activity),
  ];
}

function title(name, figure) {
  return h("div.title", h("h2", name), h("strong", figure));
}

function chart(name, field, { stepSeconds, steps }) {
  const counts = steps.map((step) => step[field]);
  const [most, minutes] = [Math.max(...counts), (steps.length * stepSeconds) / 60];
  const label = `${name} in the last ${minutes} minutes: at most ${number(most)} in ${stepSeconds} s`;
  const column = (count, place) => h(count > 0 ? "span.some" : "span", {
    style: `height: ${(100 * count) / Math.max(most, 1)}%`,
    title: `${number(count)}, ${(counts.length - 1 - place) * stepSeconds} s ago`,
  });
  return h("div.card",
    title(name, number(sum(counts))),
    h(`div.chart.${field}`, { role: "img", "aria-label": label }, counts.map(column)),
    h("div.axis", h("span", `${minutes} min ago`), h("span", most > 0 && `peak ${number(most)}`), h("span", "now")));
}
