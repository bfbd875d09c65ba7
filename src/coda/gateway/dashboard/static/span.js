// The controls for the span of time, and for the class of service whose latency is shown.

import { $, el, sync } from "./dom.js";
import { spanName } from "./format.js";
import { view } from "./view.js";

const DAY_S = 86400;
const SPANS_S = [300, 900, 3600, 6 * 3600, DAY_S, 7 * DAY_S, 30 * DAY_S];
const MIN_SPAN_S = 60;
const CUSTOM = "custom";

let latest;

/** As a `datetime-local` field wants it. */
function localTime(at) {
  const date = new Date(at * 1000);
  return new Date(date - date.getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
}

export function drawSpan(state) {
  latest = state;
  const span = Math.round(state.until - state.since);
  const spans = new Set([...SPANS_S.filter((s) => s < state.max_span_s), state.max_span_s]);
  if (!view.until) spans.add(span);
  const options = [...[...spans].sort((a, b) => a - b), CUSTOM];
  sync($("#span"), options, String, (value) => {
    const option = el("option", "", value === CUSTOM ? "From and to…" : `Last ${spanName(value)}`);
    option.value = value;
    return option;
  });
  // Setting a control again, while its list is open or it is typed in, would disturb the reader.
  const set = (field, value) => field.value !== String(value) && (field.value = value);
  set($("#span"), view.until ? CUSTOM : span);
  $("#range").hidden = !view.until;
  if (!$("#range").contains(document.activeElement)) {
    set($("#from"), localTime(state.since));
    set($("#to"), localTime(state.until));
  }
  set($("#class"), view.class);
  $("#class").hidden = view.class === "interactive" && !state.classes.some(({ name }) => name !== view.class);
}

export function listenToSpan(look) {
  $("#span").addEventListener("change", ({ target: { value } }) =>
    look(value === CUSTOM ? { until: Math.floor(latest.until / 60) * 60 } : { span_s: value, until: "" }),
  );
  $("#class").addEventListener("change", ({ target }) => look({ class: target.value }));
  $("#range").addEventListener("input", () => {
    const [from, to] = [$("#from"), $("#to")].map((field) => new Date(field.value) / 1000);
    const isValid = to - from >= MIN_SPAN_S && to > 1e9 && to < 4e9;
    $("#range-problem").textContent = isValid ? "" : "Give a start, and an end that is later.";
    if (isValid) look({ span_s: to - from, until: to });
  });
}
