// Polls the scheduler for the view that the URL's fragment names, and handles the keyboard.

import { detail, missing } from "./detail.js";
import { update } from "./dom.js";
import { LISTS, PAGE, groups, pager, table, tabs } from "./lists.js";
import { cards, identity } from "./overview.js";
import { hashFor, currentView } from "./parts.js";

const INTERVAL_MS = 2000;
const TIMEOUT_MS = 30000;
const DEBOUNCE_MS = 120;

const $ = (id) => document.getElementById(id);
const rows = () => [...document.querySelectorAll("a.row")];
let paused = false;
let timer;
/** Aborted by the next refresh, so that a slow answer never replaces a newer one. */
let request;

async function get(path, signal) {
  // Not the document's own URL, which may hold a password that fetch refuses.
  const url = new URL(path, location.origin + location.pathname);
  const reply = await fetch(url, { signal: AbortSignal.any([signal, AbortSignal.timeout(TIMEOUT_MS)]) });
  if (!reply.ok) throw Object.assign(new Error((await reply.text()).trim() || reply.statusText), { answered: true });
  return reply.json();
}

async function refresh() {
  clearTimeout(timer);
  request?.abort();
  const { signal } = (request = new AbortController());
  const view = currentView();
  if (!Object.hasOwn(LISTS, view.list)) view.list = "pods";
  const { q = "", group = "", sort = "", offset = 0 } = view;
  const query = new URLSearchParams({ q, group, sort, offset, limit: PAGE });
  const podPath = view.pod && `api/v1/pods/${view.pod.split("/").map(encodeURIComponent).join("/")}`;
  try {
    const [response, why] = await Promise.all([
      get(`api/v1/search/${view.list}?${query}`, signal),
      podPath && get(podPath, signal).catch((error) => error),
    ]);
    if (signal.aborted) return;
    render(response, why, view);
  } catch (error) {
    if (signal.aborted) return;
    showProblem(error.answered ? `The scheduler says: ${error.message}` : "The scheduler does not answer.", true);
  }
  timer = setTimeout(tick, INTERVAL_MS);
}

function tick() {
  if (!paused && !document.hidden) refresh();
}

function render(response, why, view) {
  const focused = document.activeElement?.dataset.key;
  document.title = `${view.pod ?? LISTS[view.list].title} · ${response.framework.name}`;
  const { subscribed, master } = response.framework;
  showProblem(subscribed ? response.problem : `Not subscribed to ${master}: no pod is placed.`, false);
  update($("identity"), identity(response));
  update($("overview"), cards(response));
  update($("tabs"), tabs(response, view));
  update($("groups"), groups(response, view));
  update($("table"), table(response, view));
  update($("pager"), pager(response, view));
  // Rows move as pods come and go, and the focus moves with its row.
  if (focused) rows().find((row) => row.dataset.key === focused)?.focus({ preventScroll: true });
  if (why) {
    update($("detail-body"), why instanceof Error ? missing(view.pod, why.message) : detail(why, response));
    if (!$("detail").open) $("detail").showModal();
  } else {
    $("detail").close();
  }
}

function showProblem(text, stale) {
  update($("problem"), text);
  document.body.classList.toggle("stale", stale);
}

function onNavigate() {
  $("search").value = currentView().q ?? "";
  refresh();
}

function onSearchInput() {
  history.replaceState(null, "", hashFor({ q: $("search").value, offset: 0 }));
  clearTimeout(timer);
  timer = setTimeout(refresh, DEBOUNCE_MS);
  request?.abort();
}

function togglePause() {
  paused = !paused;
  update($("live"), paused ? "Paused" : "Live");
  document.body.classList.toggle("paused", paused);
  tick();
}

/** Returns null if the browser forbids storage. A choice then lasts only as long as the page. */
function withStorage(use) {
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
  withStorage((storage) => storage.setItem("theme", dataset.theme));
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

function onKeyDown(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
  const arrow = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  let action = arrow && event.target.closest("tbody") ? () => moveRow(arrow) : KEYS.get(event.key);
  if (event.target === $("search")) {
    const leave = () => (rows()[0] ?? $("tabs").firstChild)?.focus();
    const clear = () => {
      $("search").value = "";
      $("search").blur();
      onSearchInput();
    };
    action = new Map([["Enter", leave], ["ArrowDown", leave], ["Escape", clear]]).get(event.key);
  }
  if (!action) return;
  event.preventDefault();
  action();
}

document.documentElement.dataset.theme = withStorage((storage) => storage.getItem("theme")) ?? "";
addEventListener("hashchange", onNavigate);
addEventListener("keydown", onKeyDown);
document.addEventListener("visibilitychange", tick);
$("search").addEventListener("input", onSearchInput);
$("live").addEventListener("click", togglePause);
$("theme").addEventListener("click", toggleTheme);
$("keys").addEventListener("click", () => $("help").showModal());
$("close").addEventListener("click", () => $("detail").close());
$("detail").addEventListener("close", () => {
  const { pod } = currentView();
  if (!pod) return;
  rows().find((row) => row.dataset.key === pod)?.focus();
  history.replaceState(null, "", hashFor({ pod: "" }));
  refresh();
});
onNavigate();
