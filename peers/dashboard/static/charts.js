// Four charts over time or steps, with the decisions marked.
import { byId, element, moment, precise, rate, short, whole } from "./text.js";

const HEIGHT = 180;
const FONT = "11px system-ui, 'Noto Sans', sans-serif";
const CHARTS = [
  { field: "loss", title: "Loss", say: precise, empty: "No loss has been reported yet." },
  { field: "eval_loss", title: "Evaluation loss", say: precise, empty: "No peer has reported an evaluation." },
  { field: "samples_per_second", title: "Samples per second", say: rate, empty: "Nobody has trained yet.", fromZero: true },
  { field: "active_peers", title: "Active peers", say: whole, empty: "Nobody has joined yet.", fromZero: true, counts: true },
];
const WHOLE_STEPS = Array.from({ length: 19 }, (_, power) => [1, 2, 5].map((digit) => digit * 10 ** power)).flat();
const NO_YEAR = [[86400, "{MMM} {D}", ...Array(6).fill(null), 1], [60, "{HH}:{mm}", ...Array(6).fill(null), 1], [0.001, "{HH}:{mm}:{ss}", ...Array(6).fill(null), 1]];

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

class Chart {
  constructor(kind) {
    this.kind = kind;
    this.readout = element("span", "quiet");
    this.box = element("div", "plot");
    this.box.role = "img";
    this.empty = element("p", "empty", kind.empty);
    const caption = element("figcaption", "spread", element("h3", "", kind.title), this.readout);
    byId("charts").append(element("figure", "card chart", caption, this.box, this.empty));
    new ResizeObserver(() => this.plot?.setSize({ width: this.box.clientWidth, height: HEIGHT })).observe(this.box);
  }

  show(history, axis) {
    const { field, title, say } = this.kind;
    const data = axis === "time" ? byTime(history, field) : byStep(history, field);
    const known = data[1].filter((value) => value != null);
    const blank = this.kind.counts ? !known.some(Boolean) : !known.length;
    this.marks = marks(history, axis);
    this.empty.hidden = !blank;
    this.box.ariaLabel = blank ? title : `${title}: from ${say(known[0])} to ${say(known.at(-1))}, at most ${say(Math.max(...known))}`;
    const look = blank ? null : axis + colour("ink");
    if (look !== this.look) {
      this.plot?.destroy();
      this.plot = blank ? null : new uPlot(this.options(axis), data, this.box);
    } else {
      this.plot?.setData(data);
    }
    this.look = look;
  }

  options(axis) {
    const { field, fromZero, counts } = this.kind;
    const plain = { stroke: colour("quiet"), font: FONT, ticks: { show: false }, grid: { stroke: colour("line"), width: 1 } };
    const tick = (value) => (Math.abs(value) >= 1e4 ? short(value) : String(Number(value.toPrecision(6))));
    const horizontal = axis === "time" ? { values: NO_YEAR } : { incrs: WHOLE_STEPS, values: (_, ticks) => ticks.map((each) => whole(each)) };
    return {
      width: this.box.clientWidth,
      height: HEIGHT,
      padding: [20, 18, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false }, sync: { key: "run" } },
      scales: { x: { time: axis === "time" }, y: fromZero ? { range: (_, low, high) => [0, 1.1 * high || 1] } : {} },
      axes: [
        { ...plain, ...horizontal, size: 26, space: 75, grid: { show: false } },
        { ...plain, size: 48, space: 24, values: (_, ticks) => ticks.map(tick), ...(counts && { incrs: WHOLE_STEPS }) },
      ],
      series: [
        {},
        {
          stroke: colour(field),
          width: 1.5,
          fill: fromZero ? `${colour(field)}1f` : undefined,
          points: { show: (plot) => plot.data[1].filter((value) => value != null).length < 3, fill: colour(field) },
          ...(counts && { paths: uPlot.paths.stepped({ align: 1 }) }),
        },
      ],
      hooks: { draw: [(plot) => this.drawMarks(plot)], setCursor: [(plot) => this.readOut(plot, axis)] },
    };
  }

  drawMarks(plot) {
    const { ctx, bbox } = plot;
    const scale = uPlot.pxRatio;
    let taken = ctx.canvas.width;
    ctx.save();
    ctx.strokeStyle = ctx.fillStyle = colour("quiet");
    ctx.lineWidth = scale;
    ctx.font = FONT.replace("11", 11 * scale);
    ctx.textAlign = "center";
    ctx.textBaseline = "bottom";
    ctx.setLineDash([3 * scale, 3 * scale]);
    for (const { at, label } of this.marks) {
      const x = Math.round(plot.valToPos(at, "x", true));
      const half = ctx.measureText(label).width / 2;
      ctx.beginPath();
      ctx.moveTo(x, bbox.top - 2 * scale);
      ctx.lineTo(x, bbox.top + bbox.height);
      ctx.stroke();
      const middle = Math.min(x, taken - half);
      if (x - middle < half + 30 * scale) {
        ctx.fillText(label, middle, bbox.top - 4 * scale);
        taken = middle - half - 6 * scale;
      }
    }
    ctx.restore();
  }

  readOut(plot, axis) {
    const [x, y] = plot.data.map((values) => values[plot.cursor.idx]);
    this.readout.textContent = y == null ? "" : `${this.kind.say(y)} · ${axis === "time" ? moment(x) : `step ${whole(x)}`}`;
  }
}

// The line breaks where no coordinator was up.
function byTime(history, field) {
  const { time } = history;
  const longest = Math.max(history.longest_turn, (time.at(-1) - time[0]) / 100);
  const points = time.flatMap((at, index) => {
    const point = [at, history[field][index]];
    return at - time[index - 1] > longest ? [[(at + time[index - 1]) / 2, null], point] : [point];
  });
  return [0, 1].map((column) => points.map((point) => point[column]));
}

// A step has many points, and the step can fall back. Of each, the one furthest from its predecessor is drawn.
function byStep(history, field) {
  const chosen = new Map();
  history.step.forEach((step, index) => {
    const value = history[field][index];
    if (step != null && value != null) chosen.set(step, [...(chosen.get(step) ?? []), value]);
  });
  const steps = [...chosen.keys()].sort((one, other) => one - other);
  let last = chosen.get(steps[0])?.[0];
  const furthest = (one, other) => (Math.abs(other - last) > Math.abs(one - last) ? other : one);
  return [steps, steps.map((step) => (last = chosen.get(step).reduce(furthest)))];
}

// Newest first, which is the order in which they get room for a label.
function marks({ time, step, decisions }, axis) {
  const found = decisions.filter((each) => each.time >= time[0]).map((each) => {
    const before = time.findLastIndex((at) => at <= each.time);
    return { at: axis === "time" ? Math.min(each.time, time.at(-1)) : step[before], label: each.action.replace("_at", " planned") };
  });
  return found.filter((mark) => mark.at != null).reverse();
}

const charts = CHARTS.map((kind) => new Chart(kind));

export function showCharts(history, axis) {
  for (const chart of charts) chart.show(history, axis);
}
