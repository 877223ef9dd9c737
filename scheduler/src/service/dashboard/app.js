// Asks the scheduler for what the address names, again and again, and listens to the keyboard.

import { detail, missing } from "./detail.js";
import { update } from "./dom.js";
import { LISTS, PAGE, groups, pager, table, tabs } from "./lists.js";
import { cards, identity } from "./overview.js";
import { address, place } from "./parts.js";

const INTERVAL_MS = 2000;
const PATIENCE_MS = 30000;
const TYPING_MS = 120;

const $ = (id) => document.getElementById(id);
const rows = () => [...document.querySelectorAll("a.row")];
let paused = false;
let timer;
/** Aborted by the next refresh, so that a slow answer never replaces a newer one. */
let asking;

async function get(path, signal) {
  // Not the document's own URL, which may hold a password that fetch refuses.
  const url = new URL(path, location.origin + location.pathname);
  const reply = await fetch(url, { signal: AbortSignal.any([signal, AbortSignal.timeout(PATIENCE_MS)]) });
  if (!reply.ok) throw Object.assign(new Error((await reply.text()).trim() || reply.statusText), { answered: true });
  return reply.json();
}

async function refresh() {
  clearTimeout(timer);
  asking?.abort();
  const { signal } = (asking = new AbortController());
  const here = place();
  if (!Object.hasOwn(LISTS, here.list)) here.list = "pods";
  const { q = "", group = "", sort = "", offset = 0 } = here;
  const query = new URLSearchParams({ q, group, sort, offset, limit: PAGE });
  const podPath = here.pod && `api/v1/pods/${here.pod.split("/").map(encodeURIComponent).join("/")}`;
  try {
    const [found, why] = await Promise.all([
      get(`api/v1/search/${here.list}?${query}`, signal),
      podPath && get(podPath, signal).catch((error) => error),
    ]);
    if (signal.aborted) return;
    show(found, why, here);
  } catch (error) {
    if (signal.aborted) return;
    complain(error.answered ? `The scheduler says: ${error.message}` : "The scheduler does not answer.", true);
  }
  timer = setTimeout(tick, INTERVAL_MS);
}

function tick() {
  if (!paused && !document.hidden) refresh();
}

function show(found, why, here) {
  const focused = document.activeElement?.dataset.key;
  document.title = `${here.pod ?? LISTS[here.list].title} · ${found.framework.name}`;
  const { subscribed, master } = found.framework;
  complain(subscribed ? found.problem : `Not subscribed to ${master}: no pod is placed.`, false);
  update($("identity"), identity(found));
  update($("overview"), cards(found));
  update($("tabs"), tabs(found, here));
  update($("groups"), groups(found, here));
  update($("table"), table(found, here));
  update($("pager"), pager(found, here));
  // Rows move as pods come and go, and the focus moves with its row.
  if (focused) rows().find((row) => row.dataset.key === focused)?.focus({ preventScroll: true });
  if (why) {
    update($("detail-body"), why instanceof Error ? missing(here.pod, why.message) : detail(why, found));
    if (!$("detail").open) $("detail").showModal();
  } else {
    $("detail").close();
  }
}

function complain(text, stale) {
  update($("problem"), text);
  document.body.classList.toggle("stale", stale);
}

function navigated() {
  $("search").value = place().q ?? "";
  refresh();
}

function searched() {
  history.replaceState(null, "", address({ q: $("search").value, offset: 0 }));
  clearTimeout(timer);
  timer = setTimeout(refresh, TYPING_MS);
  asking?.abort();
}

function togglePause() {
  paused = !paused;
  update($("live"), paused ? "Paused" : "Live");
  document.body.classList.toggle("paused", paused);
  tick();
}

/** With storage forbidden, a choice lasts as long as the page. */
function stored(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

/** Choosing the system's own theme goes back to following the system. */
function toggleTheme() {
  const { dataset } = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const other = (dataset.theme || system) === "dark" ? "light" : "dark";
  dataset.theme = other === system ? "" : other;
  stored((storage) => storage.setItem("theme", dataset.theme));
}

function moveRow(by) {
  const all = rows();
  const at = all.indexOf(document.activeElement.closest("tr")?.querySelector("a.row"));
  all[Math.max(0, Math.min(all.length - 1, at + by))]?.focus();
}

const KEYS = new Map([
  ["/", () => $("search").select()],
  ["j", () => moveRow(1)],
  ["k", () => moveRow(-1)],
  ["[", () => $("previous")?.click()],
  ["]", () => $("next")?.click()],
  ["p", togglePause],
  ["t", toggleTheme],
  ["?", () => $("help").showModal()],
  ...[0, 1, 2].map((tab) => [String(tab + 1), () => $("tabs").children[tab]?.click()]),
]);

function pressed(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
  const arrow = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  let act = arrow && event.target.closest("tbody") ? () => moveRow(arrow) : KEYS.get(event.key);
  if (event.target === $("search")) {
    const leave = () => (rows()[0] ?? $("tabs").firstChild)?.focus();
    const clear = () => {
      $("search").value = "";
      $("search").blur();
      searched();
    };
    act = new Map([["Enter", leave], ["ArrowDown", leave], ["Escape", clear]]).get(event.key);
  }
  if (!act) return;
  event.preventDefault();
  act();
}

document.documentElement.dataset.theme = stored((storage) => storage.getItem("theme")) ?? "";
addEventListener("hashchange", navigated);
addEventListener("keydown", pressed);
document.addEventListener("visibilitychange", tick);
$("search").addEventListener("input", searched);
$("live").addEventListener("click", togglePause);
$("theme").addEventListener("click", toggleTheme);
$("keys").addEventListener("click", () => $("help").showModal());
$("close").addEventListener("click", () => $("detail").close());
$("detail").addEventListener("close", () => {
  const { pod } = place();
  if (!pod) return;
  rows().find((row) => row.dataset.key === pod)?.focus();
  history.replaceState(null, "", address({ pod: "" }));
  refresh();
});
navigated();
