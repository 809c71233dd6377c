// Figures as people read them, and the only way in which text gets into the page: never as HTML.

export const UNKNOWN = "–";

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// Unchanged text is left alone, so that a selection lasts and a screen reader does not repeat it.
export function write(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

const shown = new WeakMap();

export function fill(parent, items, build) {
  const key = JSON.stringify(items);
  if (shown.get(parent) !== key) parent.replaceChildren(...items.map(build));
  shown.set(parent, key);
}

const format = (options) => {
  const formatter = new Intl.NumberFormat("en", options);
  return (value) => (value == null ? UNKNOWN : Math.abs(value) >= 1e15 ? value.toExponential(2) : formatter.format(value));
};

export const whole = format({ maximumFractionDigits: 0 });
export const short = format({ notation: "compact", maximumSignificantDigits: 3 });
export const precise = format({ minimumSignificantDigits: 4, maximumSignificantDigits: 4 });
export const percent = format({ style: "percent", maximumFractionDigits: 1, roundingMode: "floor" });
export const rate = (value) => (value >= 100 && value < 1e7 ? whole(value) : short(value));
export const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

export function duration(seconds) {
  const total = Math.max(0, Math.round(seconds));
  const parts = [[total / 86400, "d"], [(total / 3600) % 24, "h"], [(total / 60) % 60, "m"], [total % 60, "s"]];
  const first = parts.findIndex(([amount, unit]) => amount >= 1 || unit === "s");
  return parts.slice(first, first + 2).map(([amount, unit]) => Math.floor(amount) + unit).join(" ");
}

const dates = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23" });

export const moment = (time) => dates.format(time * 1000);
