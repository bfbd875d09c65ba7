const NONE = "–";

export const count = (value) => (value == null ? NONE : Math.round(value).toLocaleString("en"));

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** Rounded down: 100% must mean all. */
export const percent = (share) =>
  share == null ? NONE : `${Math.floor(share * 1000 + 1e-6) / 10}%`;

/** With a no-break space. */
export function duration(seconds) {
  if (seconds == null) return NONE;
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)}\u00a0ms`;
  if (seconds < 120) return `${Number(seconds.toPrecision(seconds < 10 ? 2 : 3))}\u00a0s`;
  return `${Number((seconds / 60).toFixed(seconds < 6000 ? 1 : 0))}\u00a0min`;
}

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return `${Number((bytes / 1024 ** power).toPrecision(3))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function spanName(seconds) {
  const units = [[86400, "day"], [3600, "hour"], [60, "minute"], [1, "second"]];
  const [length, unit] = units.find(([length]) => seconds % length === 0 && seconds > length);
  return seconds === 3600 ? "hour" : plural(seconds / length, unit);
}

export const clock = (at) => new Date(at * 1000).toLocaleTimeString([], { hourCycle: "h23" });

const day = (at) => new Date(at * 1000).toLocaleDateString([], { month: "short", day: "numeric" });

/** In the browser's time zone, and with its date unless that is today's. */
export const moment = (at, { now }) => (day(at) === day(now) ? clock(at) : `${day(at)}, ${clock(at)}`);

/** The same without its seconds. */
export const tick = (at, state) => moment(at, state).replace(/[:.]\d\d$/, "");

export const address = (url) => url.replace(/^http:\/\//, "");
