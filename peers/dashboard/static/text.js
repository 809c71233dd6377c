// Figures as people read them.

export const UNKNOWN = "–";

const format = (options) => {
  const formatter = new Intl.NumberFormat("en", options);
  return (value) => (value == null ? UNKNOWN : Math.abs(value) >= 1e15 ? value.toExponential(2) : formatter.format(value));
};

export const whole = format({ maximumFractionDigits: 0 });
export const short = format({ notation: "compact", maximumSignificantDigits: 3 });
export const precise = format({ minimumSignificantDigits: 4, maximumSignificantDigits: 4 });
export const percent = format({ style: "percent", maximumFractionDigits: 1, roundingMode: "floor" });
// However small a share is, it keeps two digits.
const slight = format({ style: "percent", maximumSignificantDigits: 2 });
export const share = (value) => (value < 0.1 ? slight(value) : percent(value));
export const bytes = (value) => {
  const power = Math.min(4, Math.floor(Math.log10(value || 1) / 3));
  return value == null ? UNKNOWN : `${rate(value / 1000 ** power)}\u00a0${["B", "kB", "MB", "GB", "TB"][power]}`;
};
// A figure of which nothing is known, such as a custom metric.
export const general = (value) => {
  if (value == null) return UNKNOWN;
  return value && Math.abs(value) < 1e-3 ? value.toExponential(2) : Math.abs(value) >= 1000 ? whole(value) : String(Number(value.toPrecision(4)));
};
export const rate = (value) => (value >= 100 && value < 1e7 ? whole(value) : short(value));
export const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

export function duration(seconds) {
  const total = Math.max(0, Math.round(seconds));
  const parts = [[total / 86400, "d"], [(total / 3600) % 24, "h"], [(total / 60) % 60, "m"], [total % 60, "s"]];
  const first = parts.findIndex(([amount, unit]) => amount >= 1 || unit === "s");
  return parts.slice(first, first + 2).map(([amount, unit]) => Math.floor(amount) + unit).join(" ");
}

const MINUTE = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const toTheMinute = new Intl.DateTimeFormat(undefined, MINUTE);
const toTheSecond = new Intl.DateTimeFormat(undefined, { ...MINUTE, second: "2-digit" });

export const moment = (time) => toTheMinute.format(time * 1000);
export const instant = (time) => toTheSecond.format(time * 1000);
export const nameOf = (peer) => peer.name || `…${peer.id.slice(-8)}`;

// Of a run or a peer: in a sparse run, only what went into its steps.
export const credit = (figures) => figures.samples_accepted ?? figures.samples_total;
