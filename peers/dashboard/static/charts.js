// Which charts there are, and the list of their marks.
import { Chart } from "./chart.js";
import { extentOf, placeOf } from "./curves.js";
import { byId, element, fill, pill, write } from "./dom.js";
import { duration, general, instant, percent, precise, rate, whole } from "./text.js";

const LISTED_MARKS = 12;
const LOSS = { field: "loss", title: "Loss", say: precise, colour: "run-0", empty: "No loss has been reported." };
const SPEED = { field: "samples_per_second", title: "Samples per second", say: rate, colour: "run-2", empty: "No speed has been reported.", fromZero: true };
const OF_RUN = [
  LOSS,
  { field: "eval_loss", title: "Evaluation loss", say: precise, colour: "run-3", empty: "Nothing has been evaluated.", sparse: true },
  SPEED,
  { field: "active_peers", title: "Active peers", say: whole, colour: "run-1", empty: "Nobody has joined.", fromZero: true, counts: true },
];
const OF_PEER = [
  LOSS,
  SPEED,
  { field: "samples", title: "Samples credited", say: whole, colour: "run-1", empty: "It has no credit.", fromZero: true },
  { field: "computing_share", title: "Share of the time spent computing", say: percent, colour: "run-4", empty: "It does not report that.", fromZero: true },
];
const HEAT = { field: "gpu_temperature", title: "GPU temperature, °C", say: whole, colour: "run-5" };

const charts = new Map();
let frame;

function kindsIn(histories) {
  if (!histories[0].metrics) return [...OF_PEER, ...(histories[0].gpu_temperature.some((each) => each != null) ? [HEAT] : [])];
  const names = [...new Set(histories.flatMap((history) => Object.keys(history.metrics)))].sort();
  return [...OF_RUN, ...names.map((name) => ({ metric: name, field: "value", title: name, say: general, colour: "run-4", empty: "It has no step.", held: true }))];
}

export const shownRange = () => frame?.range;

// Marks and outages are those of `chosen`, which is one of the `histories`.
export function showCharts(histories, chosen, view, onZoom) {
  const { axis } = view;
  const range = view.from == null ? extentOf(histories, axis) : [view.from, view.to];
  const marks = chosen.marks.map((mark) => ({ ...mark, at: placeOf(mark, chosen, axis) })).filter(({ at }) => at >= range[0] && at <= range[1]);
  const outages = axis === "time" ? chosen.outages.map((edges) => edges.map((edge) => edge - chosen.origin)) : [];
  const scale = axis === "step" ? "step" : chosen.origin ? "elapsed" : "clock";
  frame = { histories, axis, scale, range, marks, outages, isPart: view.from != null || view.last !== "" };

  const kinds = new Map(kindsIn(histories).map((kind) => [`${view.peer} ${kind.field} ${kind.metric}`, kind]));
  for (const [key, chart] of charts) {
    if (!kinds.has(key) && charts.delete(key)) chart.destroy();
  }
  [...kinds].forEach(([key, kind], place) => {
    if (!charts.has(key)) {
      charts.set(key, new Chart(kind, onZoom));
      byId("charts").insertBefore(charts.get(key).figure, byId("charts").children[place] ?? null);
    }
    charts.get(key).show(frame);
  });
  showMarks(marks, chosen.outages);
}

export function previewRange(range) {
  frame.range = range;
  for (const chart of charts.values()) chart.preview(range);
}

function showMarks(marks, outages) {
  fill(byId("marks"), marks.slice(-LISTED_MARKS), (mark) => {
    const when = element("time", "quiet", `${instant(mark.time)} · step ${whole(mark.step)}`);
    return element("li", "", pill(String(mark.number), "key"), element("span", "text", mark.text), when);
  });
  byId("marks").hidden = !marks.length;
  const lost = outages.reduce((sum, [start, end]) => sum + end - start, 0);
  const notes = [
    marks.length > LISTED_MARKS && `Zoom in to list the ${marks.length - LISTED_MARKS} earlier marks.`,
    outages.length > 0 && `Nothing was recorded ${outages.length === 1 ? "once" : `${outages.length} times`}, for ${duration(lost)} in all.`,
  ];
  write("marks-note", notes.filter(Boolean).join(" "));
}
