// Zooming and reading a chart: by mouse, by touch and by keyboard.

const LEAST_DRAG = 6;
const KEY_ZOOMS = { "+": 0.4, "=": 0.4, "-": 2.5 };

// `chart` has `plot`, `range` and `box`. `onZoom` gets the new range, or null for all.
export function listen(chart, onZoom) {
  const pointers = new Map();
  let pinched = null;
  const leftOf = (event) => event.clientX - chart.plot.over.getBoundingClientRect().left;
  const valueAt = (left) => chart.plot.posToVal(Math.max(0, Math.min(left, chart.plot.over.clientWidth)), "x");
  const select = (left, width) => chart.plot.setSelect({ left, width, top: 0, height: chart.plot.over.clientHeight }, false);

  chart.box.addEventListener("pointerdown", (event) => {
    if (!chart.plot || event.button) return;
    chart.box.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, { began: leftOf(event), now: leftOf(event), range: chart.range });
    chart.plot.setCursor({ left: leftOf(event), top: 1 }, true, true);
  });

  chart.box.addEventListener("pointermove", (event) => {
    const pointer = pointers.get(event.pointerId);
    if (!pointer || !chart.plot) return;
    pointer.now = leftOf(event);
    if (pointers.size === 2) {
      pinched = pinch(...pointers.values(), chart.plot.over.clientWidth) ?? pinched;
      if (pinched) chart.preview(pinched);
    } else if (event.pointerType === "mouse") {
      select(Math.min(pointer.began, pointer.now), Math.abs(pointer.now - pointer.began));
    } else {
      chart.plot.setCursor({ left: pointer.now, top: 1 }, true, true);
    }
  });

  for (const ending of ["pointerup", "pointercancel"]) {
    chart.box.addEventListener(ending, (event) => {
      const pointer = pointers.get(event.pointerId);
      pointers.clear();
      if (!pointer || !chart.plot) return;
      select(0, 0);
      const dragged = event.pointerType === "mouse" && Math.abs(pointer.now - pointer.began) >= LEAST_DRAG;
      if (pinched) onZoom(pinched);
      else if (dragged) onZoom([pointer.began, pointer.now].map(valueAt).sort((one, other) => one - other));
      pinched = null;
    });
  }

  chart.box.addEventListener("dblclick", () => onZoom(null));
  chart.box.addEventListener("keydown", (event) => {
    if (chart.plot && !event.ctrlKey && !event.metaKey && !event.altKey && press(event, chart, onZoom)) event.preventDefault();
  });
}

// The range in which the two values that the fingers first touched lie under them again.
function pinch(one, other, width) {
  if (Math.abs(one.now - other.now) < LEAST_DRAG || Math.abs(one.began - other.began) < LEAST_DRAG) return null;
  const [low, high] = one.range;
  const span = (high - low) * Math.abs((one.began - other.began) / (one.now - other.now));
  const start = low + ((high - low) * one.began - span * one.now) / width;
  return [start, start + span];
}

export function scaled([low, high], factor, around = (low + high) / 2) {
  return [around - (around - low) * factor, around + (high - around) * factor];
}

function press({ key, shiftKey }, chart, onZoom) {
  const { plot, range } = chart;
  const here = plot.cursor.left >= 0 ? plot.posToVal(plot.cursor.left, "x") : undefined;
  const direction = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (key in KEY_ZOOMS) onZoom(scaled(range, KEY_ZOOMS[key], here));
  else if (key === "0" || key === "Escape") onZoom(null);
  else if (direction && shiftKey) onZoom(range.map((edge) => edge + (direction * (range[1] - range[0])) / 3));
  else if (direction || ["Home", "End", "PageUp", "PageDown"].includes(key)) moveCursor(plot, range, key, direction);
  else return false;
  return true;
}

// To the next point, to either end, or to the highest or lowest value in view.
function moveCursor(plot, [low, high], key, direction) {
  const [xs, ...lines] = plot.data;
  const valueOf = (index) => lines.map((line) => line[index]).find((value) => value != null);
  const shown = [...xs.keys()].filter((index) => xs[index] >= low && xs[index] <= high && valueOf(index) != null);
  const now = plot.cursor.left >= 0 ? plot.cursor.idx : null;
  const extreme = (sign) => shown.reduce((best, index) => (sign * valueOf(index) > sign * valueOf(best) ? index : best), shown[0]);
  const next = direction > 0 ? shown.find((index) => now == null || index > now) : shown.findLast((index) => now == null || index < now);
  const index = direction ? next : { Home: shown[0], End: shown.at(-1), PageUp: extreme(1), PageDown: extreme(-1) }[key];
  if (index != null) plot.setCursor({ left: plot.valToPos(xs[index], "x"), top: 1 }, true, true);
}
