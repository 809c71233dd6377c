// Keeps the page in step with its address and with the server.
import { addressOf, readAddress } from "./address.js";
import { previewRange, showCharts, shownRange } from "./charts.js";
import { showControls, showRuns, wireControls } from "./controls.js";
import { byId } from "./dom.js";
import { scaled } from "./gestures.js";
import { EVENTS_ON_A_PAGE, PEERS_ON_A_PAGE, showEvents, showPeers, showRejected } from "./lists.js";
import { copyJoinLine, hasEnded, showNotices, showOverview } from "./overview.js";
import { showPeer } from "./peer.js";
import { ask, poll, watchForClosing } from "./server.js";
import { followTheme } from "./theme.js";

const STATUS_PERIOD = 2000;
const HISTORY_PERIOD = 4000;
const NARROWEST = { time: 5, step: 2 };

let view = readAddress();
let offline = false;
let runs, figures, curves; // the last answers. Each has the view that it is for

async function askFigures() {
  runs ??= await askRuns();
  const asked = view;
  const { run, q, only, page, peer, kind, find, older } = asked;
  const [status, own, events] = await Promise.all([
    ask("status", { run, q, only, shared: true, offset: page * PEERS_ON_A_PAGE, limit: peer ? 0 : PEERS_ON_A_PAGE }),
    peer ? ask("peer", { run, id: peer }, { mayLack: true }) : null,
    ask("events", { run, peer, kind, q: find, offset: older * EVENTS_ON_A_PAGE, limit: EVENTS_ON_A_PAGE }, { mayLack: true }),
  ]);
  return { view: asked, status, peer: own, events: events ?? { events: [], matching: 0 }, at: Date.now() };
}

async function askRuns() {
  const answer = await ask("runs");
  if (runs) return runs;
  if (view.run >= answer.runs.length) view = { ...view, run: 0 };
  if (answer.closes) watchForClosing(refresh);
  showRuns(answer.runs);
  setTimeout(refreshCurves);
  return answer.runs;
}

// Runs that are overlaid did not start together, so their time counts from each one's start.
async function askCurves() {
  const asked = view;
  const { run: chosen, peer, axis, last, from, to } = asked;
  const numbers = peer ? [chosen] : [...runs.keys()];
  const histories = await Promise.all(
    numbers.map(async (run) => {
      const origin = runs.length > 1 ? runs[run].started_at : 0;
      const zoom = axis === "time" ? { start: from + origin, end: to + origin } : { first_step: from, last_step: to };
      return { ...(await ask("history", { run, peer, ...(from == null ? { last } : zoom) })), origin, name: runs[run].name };
    }),
  );
  return { view: asked, histories, chosen: histories[numbers.indexOf(chosen)] };
}

function showFigures() {
  showControls(view, offline);
  if (!figures) return showNotices(null, offline);
  const now = figures.status.now + (Date.now() - figures.at) / 1000;
  const status = { ...figures.status, now, stale: figures.status.stale || (offline && !hasEnded(figures.status)) };
  showOverview(status);
  showNotices(status, offline);
  if (figures.view.peer) showPeer(figures.peer, status, figures.view);
  else showPeers(status, figures.view);
  showEvents(figures.events, figures.view);
  showRejected(status.rejected);
}

const showCurves = () => curves && showCharts(curves.histories, curves.chosen, curves.view, zoom);

const refreshFigures = poll(
  STATUS_PERIOD,
  askFigures,
  (answer) => {
    if (view.page && !view.peer && !answer.status.peers.length) return change({ page: 0 });
    if (view.older && !answer.events.events.length) return change({ older: 0 });
    figures = answer;
    offline = false;
    showFigures();
  },
  () => {
    offline = true;
    view = figures?.view ?? view; // so that no filter seems applied that is not
    history.replaceState(null, "", addressOf(view));
    showFigures();
    showCurves();
  },
);

const refreshCurves = poll(HISTORY_PERIOD, askCurves, (answer) => {
  curves = answer;
  showCurves();
});

function refresh() {
  refreshFigures();
  refreshCurves();
}

function change(changes) {
  if (offline) return;
  const wanted = typeof changes === "function" ? changes(view) : changes;
  view = { ...view, ...wanted };
  history.replaceState(null, "", addressOf(view));
  showControls(view, offline);
  refreshFigures();
  if (["run", "axis", "last", "from"].some((part) => part in wanted)) refreshCurves();
}

function zoom(range) {
  if (offline) return showCurves();
  const span = range && Math.max(range[1] - range[0], NARROWEST[view.axis]);
  const longest = Math.max(...curves.histories.map((each) => (view.axis === "time" ? each.last_time - each.first_time : figures.status.step)));
  if (!range || (span > shownRange()[1] - shownRange()[0] && span >= longest)) return change({ from: null, to: null, last: "" });
  const from = Math.floor((range[0] + range[1] - span) / 2);
  previewRange([from, Math.ceil(from + span)]);
  change({ from, to: Math.ceil(from + span) });
}

function followAddress() {
  view = readAddress();
  refresh();
}

// A link within the page needs no new load. With a key held, the browser opens it its own way.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a.inner");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  if (offline) return;
  history.pushState(null, "", link.href);
  followAddress();
  scrollTo(0, 0);
  byId("run-id").focus();
});
addEventListener("popstate", followAddress);
byId("copy").addEventListener("click", copyJoinLine);
byId("zoom-in").addEventListener("click", () => curves && zoom(scaled(shownRange(), 0.4)));
byId("zoom-out").addEventListener("click", () => curves && zoom(scaled(shownRange(), 2.5)));
wireControls(change);
followTheme(showCurves);
showControls(view, offline);
refreshFigures();
