import { call, hasKey, setKey } from "./api.js";
import { drawCharts } from "./charts.js";
import { $ } from "./dom.js";
import { clock } from "./format.js";
import { openRequest, refreshRequest } from "./request.js";
import { drawTimeline } from "./timeline.js";
import { drawWorkers } from "./workers.js";

const REFRESH_MS = 2000;
const TYPING_MS = 250;

let timer;
let latestCall = 0;
let isPaused = false;
let shownAt = null;
let lookedUp = "";

function show(view) {
  $("#loading").hidden = view !== "loading";
  $("#sign-in").hidden = view !== "sign-in";
  $("main").hidden = $("#pause").hidden = $("#change-key").hidden = view !== "main";
}

function setStatus(text, problem = "") {
  $("#status").textContent = text;
  $("#status").className = text.toLowerCase();
  $("#error").hidden = !problem;
  if ($("#error").textContent !== problem) $("#error").textContent = problem;
  $("main").classList.toggle("stale", Boolean(problem));
}

function askForKey(problem, canCancel = false) {
  clearTimeout(timer);
  latestCall++;
  shownAt = null;
  $("#request").close();
  setStatus("");
  show("sign-in");
  $("#user").textContent = "";
  $("#cancel-sign-in").hidden = !canCancel;
  $("#key-problem").textContent = problem;
  $("#key").focus();
}

function draw(state, query) {
  show("main");
  setStatus(isPaused ? "Paused" : "Live");
  shownAt = clock(0);
  $("#user").textContent = hasKey() ? state.user : "";
  $("#change-key").textContent = hasKey() ? "Sign out" : "Enter a key";
  drawCharts(state, query.trend_s);
  drawWorkers(state, setDraining);
  drawTimeline(state, query, openRequest);
  if (state.found && lookedUp !== query.find) openRequest(state.found);
  else refreshRequest();
  lookedUp = query.find;
}

async function refresh() {
  clearTimeout(timer);
  const thisCall = ++latestCall;
  const query = {
    trend_s: Number($("#trend-span").value),
    timeline_s: Number($("#timeline-span").value),
    find: $("#find").value.trim(),
  };
  try {
    const state = await call("dashboard/state", query);
    if (thisCall !== latestCall) return;
    draw(state, query);
  } catch (error) {
    if (thisCall !== latestCall) return;
    if (error.status === 401) return askForKey(hasKey() ? "That key is not accepted." : "");
    if (!shownAt) show(null);
    const age = shownAt ? ` These figures are from ${shownAt}.` : "";
    setStatus("Offline", `${error.message}${age}${isPaused ? "" : " Trying again."}`);
  }
  if (!isPaused && !document.hidden) timer = setTimeout(refresh, REFRESH_MS);
}

async function setDraining(url, shouldDrain) {
  try {
    await call("admin/drain", { worker: url }, shouldDrain ? "POST" : "DELETE");
  } catch (error) {
    if (error.status === 401) return askForKey("This needs the administrator's key.", true);
    alert(`Nothing was changed. ${error.message}`);
  }
  refresh();
}

function restart() {
  setStatus("");
  show("loading");
  refresh();
}

$("#sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = $("#key").value.trim();
  $("#key").value = "";
  if (!/^[!-~]+$/.test(key)) return askForKey("A key has only ASCII characters, and no spaces.");
  setKey(key);
  restart();
});
$("#cancel-sign-in").addEventListener("click", restart);
$("#change-key").addEventListener("click", () => {
  if (!hasKey()) return askForKey("", true);
  setKey("");
  location.reload(); // Nothing that the key showed stays in the page.
});
$("#pause").addEventListener("click", () => {
  isPaused = !isPaused;
  $("#pause").textContent = isPaused ? "Resume" : "Pause";
  if (!isPaused) return refresh();
  clearTimeout(timer);
  latestCall++;
  setStatus("Paused");
});
$("#trend-span").addEventListener("change", refresh);
$("#timeline-span").addEventListener("change", refresh);
$("#find").addEventListener("input", () => {
  clearTimeout(timer);
  latestCall++;
  timer = setTimeout(refresh, TYPING_MS);
});
document.addEventListener("visibilitychange", () => {
  if (!document.hidden && !isPaused && $("#sign-in").hidden) refresh();
});

refresh();
