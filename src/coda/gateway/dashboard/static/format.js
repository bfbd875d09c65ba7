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
  return `${Number((seconds / 60).toFixed(1))}\u00a0min`;
}

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return `${Number((bytes / 1024 ** power).toPrecision(3))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export const ago = (seconds) =>
  seconds === 0 ? "now" : seconds % 60 ? `−${seconds} s` : `−${seconds / 60} min`;

export const clock = (secondsAgo) => new Date(Date.now() - secondsAgo * 1000).toLocaleTimeString();

export const address = (url) => url.replace(/^http:\/\//, "");
