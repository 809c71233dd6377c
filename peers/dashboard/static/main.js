// Asks the server every few seconds, and wires the controls.
import { showCharts } from "./charts.js";
import { showEvents, showPeers, showRejected } from "./lists.js";
import { copyJoinLine, showNotices, showOverview } from "./overview.js";
import { byId, write } from "./text.js";

const STATUS_PERIOD = 2000;
const HISTORY_PERIOD = 4000;
const TIMEOUT = 10000;

const query = { offset: 0, limit: 15, q: "", only: "all" };
const view = { axis: "time", last: "" };
let status, history;

async function ask(route, parameters) {
  const response = await fetch(`api/${route}?${new URLSearchParams(parameters)}`, { signal: AbortSignal.timeout(TIMEOUT) });
  if (!response.ok) throw new Error(`${route}: ${response.status}`);
  return response.json();
}

// Returns a function that refreshes now. An answer that a later question has overtaken is dropped.
function poll(period, question, onAnswer, onFailure = () => {}) {
  let timer, latest = 0;
  async function refresh() {
    clearTimeout(timer);
    const number = ++latest;
    const answer = await question().catch(() => null);
    if (number !== latest) return;
    if (!document.hidden) timer = setTimeout(refresh, period);
    if (answer) onAnswer(answer);
    else onFailure();
  }
  document.addEventListener("visibilitychange", refresh);
  refresh();
  return refresh;
}

const refreshStatus = poll(
  STATUS_PERIOD,
  () => ask("status", query),
  (answer) => {
    status = answer;
    if (query.offset && !status.peers.length) return changeQuery({ offset: 0 });
    showOverview(status);
    showNotices(status, false);
    showPeers(status, query);
    showRejected(status.rejected);
  },
  () => showNotices(status, true),
);

const refreshHistory = poll(
  HISTORY_PERIOD,
  () => Promise.all([ask("history", view.last ? { last: view.last } : {}), ask("events", {})]),
  ([answer, { events }]) => {
    history = answer;
    showCharts(history, view.axis);
    showEvents(events);
  },
);

function changeQuery(changes) {
  Object.assign(query, changes);
  refreshStatus();
}

function onChoice(id, act) {
  for (const button of byId(id).children) {
    button.addEventListener("click", () => {
      for (const other of byId(id).children) other.ariaPressed = other === button;
      act(button.value);
    });
  }
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  write("theme", theme === "dark" ? "Light" : "Dark");
  if (history) showCharts(history, view.axis);
}

// A browser that blocks storage throws, and then the choice lasts for this visit only.
function remembered(theme) {
  try {
    if (theme) localStorage.setItem("swarmpulse-theme", theme);
    return localStorage.getItem("swarmpulse-theme");
  } catch {
    return theme;
  }
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const followTheme = () => setTheme(remembered() ?? (prefersDark.matches ? "dark" : "light"));
prefersDark.addEventListener("change", followTheme);
followTheme();

byId("theme").addEventListener("click", () => setTheme(remembered(document.documentElement.dataset.theme === "dark" ? "light" : "dark")));
byId("copy").addEventListener("click", copyJoinLine);
byId("search").addEventListener("input", (event) => changeQuery({ q: event.target.value, offset: 0 }));
onChoice("only", (only) => changeQuery({ only, offset: 0 }));
for (const [id, pages] of [["previous", -1], ["next", 1]]) {
  byId(id).addEventListener("click", () => {
    if (byId(id).ariaDisabled !== "true") changeQuery({ offset: Math.max(0, query.offset + pages * query.limit) });
  });
}
onChoice("axis", (axis) => {
  view.axis = axis;
  if (history) showCharts(history, axis);
});
onChoice("range", (last) => {
  view.last = last;
  refreshHistory();
});
