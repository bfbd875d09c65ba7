const TIMEOUT_MS = 10_000;
const KEY_ITEM = "coda-key";

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

// Session storage belongs to this tab and, unlike a cookie, is never sent by the browser itself.
// Where the browser forbids it, the key lasts until the page is reloaded.
let key = "";
try {
  key = sessionStorage.getItem(KEY_ITEM) ?? "";
} catch {}

export const hasKey = () => key !== "";

export function setKey(value) {
  key = value;
  try {
    sessionStorage.setItem(KEY_ITEM, value);
  } catch {}
}

export async function call(path, query, method = "GET") {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  let response;
  try {
    response = await fetch(`${path}?${new URLSearchParams(query)}`, { method, headers, signal });
  } catch {
    throw new Error("The gateway does not answer.");
  }
  const body = await response.json().catch(() => null);
  if (response.ok && body) return body;
  const fallback = `The gateway gave no usable answer (HTTP ${response.status}).`;
  throw new Refusal(response.status, body?.error?.message ?? fallback);
}
