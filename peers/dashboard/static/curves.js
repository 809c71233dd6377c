// From the answers of api/history to the lines that a chart draws.

// `source` has the columns `time` and `step`. The line breaks only where an outage is most of the way between two points.
function byTime(source, field, { outages, origin }) {
  const [xs, ys] = [[], []];
  source.time.forEach((at, index) => {
    const before = source.time[index - 1];
    const lost = outages.reduce((sum, [start, end]) => sum + Math.max(0, Math.min(end, at) - Math.max(start, before)), 0);
    if (lost > (at - before) / 2) {
      xs.push((at + before) / 2 - origin);
      ys.push(null);
    }
    xs.push(at - origin);
    ys.push(source[field][index]);
  });
  return [xs, ys];
}

// A step has many points, and the step can fall back. Of each, the one furthest from its predecessor is drawn.
function byStep(source, field) {
  const chosen = new Map();
  source.step.forEach((step, index) => {
    const value = source[field][index];
    if (step != null && value != null) chosen.set(step, [...(chosen.get(step) ?? []), value]);
  });
  const steps = [...chosen.keys()].sort((one, other) => one - other);
  let last = chosen.get(steps[0])?.[0];
  const furthest = (one, other) => (Math.abs(other - last) > Math.abs(one - last) ? other : one);
  return [steps, steps.map((step) => (last = chosen.get(step).reduce(furthest)))];
}

export function lineOf(history, kind, axis) {
  const source = kind.metric ? history.metrics[kind.metric] : history;
  if (!source) return [[], []];
  return axis === "time" ? byTime(source, kind.field, history) : byStep(source, kind.field);
}

export const placeOf = (mark, history, axis) => (axis === "time" ? mark.time - history.origin : mark.step);

// What all charts show when nothing is zoomed into: every point and every mark.
export function extentOf(histories, axis) {
  const places = histories.flatMap((history) => [
    ...(axis === "time" ? history.time.map((at) => at - history.origin) : history.step.filter((step) => step != null)),
    ...history.marks.map((mark) => placeOf(mark, history, axis)),
  ]);
  const [low, high] = places.reduce(([least, most], place) => [Math.min(least, place), Math.max(most, place)], [Infinity, -Infinity]);
  return places.length ? [low, Math.max(high, low + 1)] : [0, 1];
}
