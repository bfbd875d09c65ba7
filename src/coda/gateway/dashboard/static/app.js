import { call, hasKey, setKey } from "./api.js";
import { drawCharts } from "./charts.js";
import { drawComparisons } from "./compare.js";
import { $, el, fill } from "./dom.js";
import { clock } from "./format.js";
import { drawList } from "./list.js";
import { followState, setDraining } from "./notices.js";
import { refreshPrefixes } from "./prefixes.js";
import { openRequest, refreshRequest } from "./request.js";
import { drawSpan, listenToSpan } from "./span.js";
import { drawTimeline } from "./timeline.js";
import { changeView, loadView, view } from "./view.js";
import { drawWorkers } from "./workers.js";

const REFRESH_MS = 2000;
const TYPING_MS = 250;
const NOT_ACCEPTED = "That key is not accepted.";

let timer;
let latestCall = 0;
let isPaused = false;
let shown = null;
let problem = "";

function show(part) {
  $("#loading").hidden = part !== "loading";
  $("#sign-in").hidden = part !== "sign-in";
  $("main").hidden = $("#pause").hidden = $("#change-key").hidden = part !== "main";
}

function drawStatus() {
  const status = problem ? "Offline" : !shown ? "" : isPaused ? "Paused" : "Live";
  $("#status").textContent = status;
  $("#status").className = status.toLowerCase();
  $("#error").hidden = !problem;
  const age = shown ? ` These figures are from ${clock(shown.now)}.` : "";
  fill($("#error"), problem && `${problem}${age}${isPaused ? "" : " Trying again."}`);
  $("main").classList.toggle("stale", Boolean(problem));
}

function stopRefreshing() {
  clearTimeout(timer);
  return ++latestCall;
}

function askForKey(complaint, canCancel = false) {
  stopRefreshing();
  shown = null;
  problem = "";
  $("#request").close();
  drawStatus();
  show("sign-in");
  $("#user").textContent = "";
  $("#cancel-sign-in").hidden = !canCancel;
  $("#key-problem").textContent = complaint;
  $("#key").focus();
}

function draw(state) {
  show("main");
  $("#user").textContent = state.user ?? "";
  $("#change-key").textContent = hasKey() ? "Sign out" : "Enter a key";
  $("#change-key").hidden = !state.takes_keys;
  const { tone, headline, details } = state.health;
  $("#health").className = `card ${tone}`;
  const sentences = [...details, state.unread].filter(Boolean);
  fill($("#health"), el("strong", "", headline), ...sentences.flatMap((text) => [" ", el("bdi", "", text)]));
  drawSpan(state);
  drawCharts(state, (span_s, until) => look({ span_s, until }, true));
  drawComparisons(state);
  drawWorkers(state, drain);
  drawList(state, openRequest);
  drawTimeline(state, openRequest);
  refreshPrefixes(state);
  refreshRequest();
}

/** Returns the state that it has drawn, if it has. */
async function refresh() {
  const thisCall = stopRefreshing();
  const { span_s, until, timeline_s, find } = view;
  const query = { span_s, until: until || 0, timeline_s, find: find.trim(), class: view.class };
  let state;
  try {
    state = await call("dashboard/state", query);
  } catch (error) {
    if (thisCall !== latestCall) return;
    if (error.status === 401) return askForKey(hasKey() ? NOT_ACCEPTED : "");
    if (!shown) show(null);
    problem = error.message;
  }
  if (thisCall !== latestCall) return;
  if (state && hasKey() && state.user == null) {
    // A gateway without users' keys lets anybody in, whatever key they send.
    setKey("");
    if (state.takes_keys) return askForKey(NOT_ACCEPTED, true);
  }
  if (state) {
    followState(state);
    [shown, problem] = [state, ""];
    draw(state);
  }
  drawStatus();
  if (!isPaused && !document.hidden) timer = setTimeout(refresh, REFRESH_MS);
  return state;
}

function look(changes, isStep) {
  changeView(changes, isStep);
  return refresh();
}

async function drain(url, shouldDrain) {
  if (await setDraining(url, shouldDrain)) await refresh();
  else askForKey("This needs the administrator's key.", true);
}

function restart() {
  show("loading");
  refresh();
}

$("#sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = $("#key").value.trim();
  $("#key").value = "";
  if (!/^[!-~]+$/.test(key)) {
    return askForKey("A key has only ASCII characters, and no spaces.", !$("#cancel-sign-in").hidden);
  }
  setKey(key);
  restart();
});
$("#cancel-sign-in").addEventListener("click", restart);
$("#change-key").addEventListener("click", () => {
  if (!hasKey()) return askForKey("", true);
  setKey("");
  changeView({ find: "", row: "" });
  location.reload(); // Nothing that the key showed stays in the page.
});
$("#pause").addEventListener("click", () => {
  isPaused = !isPaused;
  $("#pause").textContent = isPaused ? "Resume" : "Pause";
  drawStatus();
  if (isPaused) stopRefreshing();
  else refresh();
});
listenToSpan(look);
$("#timeline-span").addEventListener("change", ({ target }) => look({ timeline_s: target.value }));
$("#find").addEventListener("input", ({ target }) => {
  stopRefreshing();
  view.find = target.value;
  timer = setTimeout(() => look({}), TYPING_MS);
});
// Only Enter opens a request: what is being typed may be the start of another request's id.
$("#search").addEventListener("submit", async (event) => {
  event.preventDefault();
  const state = await look({ find: $("#find").value });
  const row = state?.exact ?? (state?.listed.length === 1 && view.find && state.listed[0].row);
  if (row) openRequest(row);
});
document.addEventListener("visibilitychange", () => {
  if (!document.hidden && !isPaused && $("#sign-in").hidden) refresh();
});

function start() {
  loadView();
  $("#find").value = view.find;
  $("#timeline-span").value = view.timeline_s;
  refresh();
}

addEventListener("popstate", start);
start();
