// One figure over time or steps, with a line for each run.
import { lineOf } from "./curves.js";
import { element } from "./dom.js";
import { listen } from "./gestures.js";
import { drawMarks } from "./marks.js";
import { duration, instant, short, whole } from "./text.js";

const HEIGHT = 180;
const FONT = "11px system-ui, 'Noto Sans', sans-serif";
const WHOLE_STEPS = Array.from({ length: 19 }, (_, power) => [1, 2, 5].map((digit) => digit * 10 ** power)).flat();
const DURATIONS = [1, 5, 15, 60, 300, 900, 3600, 3 * 3600, 6 * 3600, ...[1, 2, 5, 10, 30, 100, 365].map((days) => days * 86400)];
const NO_YEAR = [[86400, "{MMM} {D}"], [60, "{HH}:{mm}"], [0.001, "{HH}:{mm}:{ss}"]].map((row) => [...row, ...Array(6).fill(null), 1]);
const SCALES = {
  clock: { ticks: { values: NO_YEAR }, say: instant },
  elapsed: { ticks: { incrs: DURATIONS, values: (_, ticks) => ticks.map(duration) }, say: (x) => `after ${duration(x)}` },
  step: { ticks: { incrs: WHOLE_STEPS, values: (_, ticks) => ticks.map((each) => whole(each)) }, say: (x) => `step ${whole(x)}` },
};

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

export class Chart {
  constructor(kind, onZoom) {
    this.kind = kind;
    this.readout = element("p", "quiet readout");
    this.box = Object.assign(element("div", "plot"), { role: "group", tabIndex: 0 });
    this.box.setAttribute("aria-describedby", "chart-help");
    this.box.addEventListener("focus", () => (this.readout.ariaLive = "polite"));
    this.box.addEventListener("blur", () => (this.readout.ariaLive = null));
    this.empty = element("p", "empty");
    this.figure = element("figure", "card chart", element("figcaption", "", element("h3", "", kind.title), this.readout), this.box, this.empty);
    new ResizeObserver(() => this.plot?.setSize({ width: this.box.clientWidth, height: HEIGHT })).observe(this.box);
    listen(this, onZoom);
  }

  // `frame` is what all charts share: the histories, the axis and its scale, the range, the marks and the outages.
  show(frame) {
    const { title, say, counts, empty } = this.kind;
    const lines = frame.histories.map((history) => lineOf(history, this.kind, frame.axis));
    const known = lines.flatMap(([, values]) => values).filter((value) => value != null);
    const blank = counts ? !known.some(Boolean) : !known.length;
    this.frame = frame;
    this.range = frame.range;
    this.empty.hidden = !blank;
    this.empty.textContent = frame.isPart ? "Nothing was reported in this stretch." : empty;
    const highest = known.reduce((one, other) => Math.max(one, other), -Infinity);
    this.box.ariaLabel = blank ? title : `${title}: from ${say(known[0])} to ${say(known.at(-1))}, at most ${say(highest)}`;
    const data = lines.length > 1 ? uPlot.join(lines) : lines[0];
    const look = blank ? null : [frame.scale, lines.length, colour("ink")].join();
    if (look !== this.look) {
      this.plot?.destroy();
      this.plot = blank ? null : new uPlot(this.options(), data, this.box);
    } else {
      this.plot?.setData(data);
    }
    this.look = look;
  }

  // Until finer points come.
  preview(range) {
    this.range = range;
    this.plot?.setData(this.plot.data);
  }

  destroy() {
    this.plot?.destroy();
    this.plot = null;
    this.figure.remove();
  }

  options() {
    const { fromZero, counts } = this.kind;
    const { scale, histories } = this.frame;
    const plain = { stroke: colour("quiet"), font: FONT, ticks: { show: false }, grid: { stroke: colour("line"), width: 1 } };
    const tick = (value) => (Math.abs(value) >= 1e4 ? short(value) : value && Math.abs(value) < 1e-3 ? value.toExponential(1) : String(Number(value.toPrecision(6))));
    const draw = (plot) => drawMarks(plot, this.frame.marks, this.frame.outages, { font: FONT, ink: colour("quiet") });
    return {
      width: this.box.clientWidth,
      height: HEIGHT,
      padding: [20, 18, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false }, sync: { key: "run" } },
      scales: { x: { time: scale === "clock", range: () => this.range }, y: fromZero ? { range: (_, low, high) => [0, 1.1 * high || 1] } : {} },
      axes: [
        { ...plain, ...SCALES[scale].ticks, size: 26, space: 75, grid: { show: false } },
        { ...plain, size: 52, space: 24, values: (_, ticks) => ticks.map(tick), ...(counts && { incrs: WHOLE_STEPS }) },
      ],
      series: [{}, ...histories.map((_, run) => this.series(colour(histories.length > 1 ? `run-${run}` : this.kind.colour)))],
      hooks: { draw: [draw], setCursor: [(plot) => this.readOut(plot)] },
    };
  }

  series(stroke) {
    const { fromZero, counts, sparse, held } = this.kind;
    const isFew = (plot, line) => plot.data[line].filter((value) => value != null).length < (sparse || held ? 40 : 3);
    return {
      stroke,
      width: 1.5,
      spanGaps: sparse,
      fill: fromZero && this.frame.histories.length === 1 ? `${stroke}1f` : undefined,
      points: { show: isFew, fill: stroke },
      ...((counts || held) && { paths: uPlot.paths.stepped({ align: 1 }) }),
    };
  }

  readOut(plot) {
    const { idx, left } = plot.cursor;
    const [xs, ...lines] = plot.data;
    if (idx == null || left < 0) return void (this.readout.textContent = "");
    const { histories, marks, scale } = this.frame;
    const values = lines.flatMap((line, run) => {
      const isKnown = (value) => (this.kind.sparse ? value != null : value !== undefined);
      const hasEnded = lines.length > 1 && line.findLastIndex(isKnown) < idx;
      const value = hasEnded ? null : line.slice(0, idx + 1).findLast(isKnown);
      return value == null ? [] : [(lines.length > 1 ? `${histories[run].name} ` : "") + this.kind.say(value)];
    });
    const near = marks.filter((mark) => Math.abs(plot.valToPos(mark.at, "x") - left) < 4).map((mark) => mark.text);
    this.readout.textContent = [...values, SCALES[scale].say(xs[idx]), ...near].join(" · ");
  }
}
