import { call } from "./api.js";
import { $, el, fill, sized } from "./dom.js";
import { address, count, duration, plural } from "./format.js";

const CAUSES = new Map([
  ["retry", ["Earlier attempt", "Another worker failed it or was busy, so it was sent on."]],
  ["intake", ["Intake", "It was being tokenized, or the running step had to end."]],
  ["busy", ["Worker busy", "No slot was free, or other prefills took the token budget."]],
  ["memory", ["No room in KV memory", "Running requests held the blocks that it needed."]],
  ["order", ["Others were put first", "It would have fitted, but admission chose other requests."]],
  ["loading", ["Loading KV", "Its prefix was on the way up from DRAM or disk."]],
  ["prefill", ["Prefill", "The part of its prompt that no tier held was being computed."]],
]);
const TIERS = new Map([["gpu", "GPU"], ["dram", "DRAM"], ["other", "another store"]]);
const REASONS = new Map([
  ["affinity", "it held the session's prefix"],
  ["load", "it had the least load"],
  ["memory", "it had room in KV memory"],
  ["length", "it was decoding contexts of a like length"],
  ["round_robin", "it was its turn"],
]);
const CLIENT_LEFT = 499;

let selected = null;

export function openRequest(serial) {
  selected = serial;
  fill($("#request-body"), el("p", "placeholder", "Loading…"));
  if (!$("#request").open) $("#request").showModal();
  refreshRequest();
}

export async function refreshRequest() {
  const serial = selected;
  if (!$("#request").open) return;
  const content = await call("dashboard/request", { serial }).then(describe, (error) => [
    el("p", "placeholder bad", error.message),
  ]);
  if (serial === selected) fill($("#request-body"), ...content);
}

$("#request").addEventListener("click", (event) => {
  if (event.target === event.currentTarget) event.target.close(); // On the backdrop.
});

function describe(request) {
  const tone = { true: "good", false: "bad", null: "" }[request.meets_slo];
  return [
    el("p", `verdict ${tone}`, verdict(request)),
    el("h3", "", "Before the first token"),
    causes(request),
    el("h3", "", "Details"),
    el("dl", "facts", ...facts(request)),
  ];
}

function verdict(request) {
  const { status, meets_slo, ttft_s, tbt_s, duration_s, allowed_ttft_s, is_stream } = request;
  const allowed = `${duration(allowed_ttft_s)} allowed`;
  if (status === CLIENT_LEFT) return `The client left after ${duration(duration_s)}.`;
  if (status && status !== 200) return `Failed with HTTP ${status} after ${duration(duration_s)}.`;
  const outcome = meets_slo == null ? "In progress" : meets_slo ? "Met the SLO" : "Missed the SLO";
  if (meets_slo === false && tbt_s && ttft_s <= allowed_ttft_s) {
    return `${outcome}: tokens ${duration(tbt_s)} apart, ${duration(request.allowed_tbt_s)} allowed.`;
  }
  if (ttft_s != null) return `${outcome}: first token after ${duration(ttft_s)}, ${allowed}.`;
  if (!status && is_stream) return `${outcome}: no token after ${duration(duration_s)}, ${allowed}.`;
  return `${outcome}: ${status ? "answered" : "no answer"} after ${duration(duration_s)}.`;
}

function causes({ wait, worker, num_attempts, dispatch_s }) {
  const spent = { ...(num_attempts > 1 && { retry: dispatch_s }), ...wait?.spent_s };
  const order = [...CAUSES.keys()];
  const names = Object.keys(spent).sort((a, b) => order.indexOf(a) - order.indexOf(b));
  const longest = Math.max(...Object.values(spent));
  const rows = names.map((name) => {
    const [title, meaning] = CAUSES.get(name) ?? [name, ""];
    const isCurrent = name === wait?.cause;
    return el(
      "li",
      spent[name] === longest ? "longest" : "",
      el("span", "", title, isCurrent ? el("span", "tag", "last seen") : ""),
      el("span", "number", duration(spent[name])),
      el("span", "meter", sized(el("i", name === "prefill" ? name : "waiting"), spent[name] / longest)),
      el("small", "muted", meaning),
    );
  });
  const silence = worker
    ? "The worker has given no account of this request. Stock vLLM gives none."
    : "No worker was in service.";
  return el("div", "", el("ul", "causes", ...rows), wait ? "" : el("p", "muted", silence));
}

function tokenCount(tokens, isEstimated) {
  return (isEstimated ? "about " : "") + plural(tokens, "token");
}

function prompt({ wait, prompt_tokens, cached_tokens, is_prompt_estimated }) {
  const reused = Object.entries(wait?.reused_tokens ?? {}).map(
    ([tier, tokens]) => `${count(tokens)} from ${TIERS.get(tier) ?? tier}`,
  );
  if (!reused.length && cached_tokens) reused.push(count(cached_tokens));
  const counted = wait?.prompt_tokens;
  const total = tokenCount(counted || prompt_tokens, is_prompt_estimated && !counted);
  return reused.length ? `${total}; reused ${reused.join(", ")}` : total;
}

function facts(request) {
  const { worker, reason, tbt_s, allowed_tbt_s } = request;
  const pace = tbt_s ? `, ${duration(tbt_s)} apart (${duration(allowed_tbt_s)} allowed)` : "";
  const rows = {
    Prompt: prompt(request),
    Output: tokenCount(request.output_tokens, request.is_output_estimated) + pace,
    "Tools called": request.tools.join(", "),
    Worker: worker && `${address(worker)}: ${REASONS.get(reason) ?? reason}`,
    User: request.user,
    Model: request.model,
    API: request.endpoint + (request.is_stream ? ", streamed" : ""),
    "Request id": request.request_id,
    "Trace id": request.trace_id,
    Session: request.session,
  };
  return Object.entries(rows).flatMap(([name, value]) =>
    value ? [el("dt", "", name), el("dd", "", el("bdi", "", value))] : [],
  );
}
