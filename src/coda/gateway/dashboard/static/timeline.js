import { $, el, fill, sized, sync } from "./dom.js";
import { clock, count, duration, spanName } from "./format.js";
import { view } from "./view.js";

const PHASES = { unknown: "not broken down", stalled: "paused or stalled" };
const NUM_TICKS = 3;

export function drawTimeline({ sessions, until, sees_all }, open) {
  // Under the keyboard the timeline holds still, or each request would slide away from the focus.
  const isHeld = Boolean($("#rows button:focus-visible") || ($("#request").open && $("#rows .opener")));
  $("#held").hidden = !isHeld;
  if (isHeld) return;
  $("#rows .opener")?.classList.remove("opener");

  const span = Number(view.timeline_s);
  const since = until - span;
  const { total, shown } = sessions;
  const whose = sees_all ? "" : ", yours only";
  $("#sessions-summary").textContent =
    total > shown.length
      ? `The ${shown.length} of ${count(total)} that waited longest, ${view.class} ones first${whose}`
      : total ? `${count(total)} active${whose}` : "";
  $("#rows").hidden = $("#axis").hidden = $("#timeline .legend").hidden = total === 0;
  $("#no-sessions").hidden = total > 0;
  const when = view.until ? `the span's last ${spanName(span)}` : `the last ${spanName(span)}`;
  $("#no-sessions").textContent = view.find.trim()
    ? `No session that matches was active in ${when}.`
    : `No requests${sees_all ? "" : " of yours"} in ${when}.` +
      (view.until ? "" : " To point an agent here, run: coda connect claude, codex or opencode.");

  const ticks = Array.from({ length: NUM_TICKS + 1 }, (_, i) => since + (span * i) / NUM_TICKS);
  fill($("#axis"), ...ticks.map((at) => el("span", "", clock(at))));

  const place = (node, start, end) => {
    start = Math.max(start, since);
    node.style.left = `${(100 * (start - since)) / span}%`;
    sized(node, (Math.min(end, until) - start) / span);
  };
  const createRow = () => el("div", "row", el("div", "label"), el("div", "track", el("div"), el("div")));
  sync($("#rows"), shown, (session) => session.key, createRow, (row, session) => {
    const { user, name, rounds } = session;
    fill($(".label", row), el("bdi", "name", user), el("span", "muted", name));
    $(".label", row).title = user;
    const [tools, requests] = $(".track", row).children;
    const calls = rounds.filter((round) => round.tools.length && round.next_at > since && endOf(round) < until);
    sync(tools, calls, (round) => round.row, () => el("span", "tool-call"), (node, round) => {
      place(node, endOf(round), round.next_at);
      node.title = `${round.tools.join(", ")}: ${duration(Math.max(round.next_at - endOf(round), 0))}`;
    });
    const visible = rounds.filter((round) => endOf(round) >= since);
    sync(requests, visible, (round) => round.row, createRound, (button, round) => {
      place(button, round.started_at, endOf(round));
      drawRound(button, round, since, until, user);
      button.onclick = () => {
        button.classList.add("opener");
        open(round.row);
      };
    });
  });
  if (!$("#rows [tabindex='0']")) $("#rows button")?.setAttribute("tabindex", 0);
}

const endOf = (round) => round.phases.reduce((at, [, seconds]) => at + seconds, round.started_at);

function createRound() {
  const button = el("button", "round");
  button.tabIndex = -1;
  return button;
}

function drawRound(button, round, since, until, user) {
  const words = [];
  let start = round.started_at;
  const parts = round.phases.map(([phase, seconds]) => {
    const end = start + seconds;
    const part = el("i", phase);
    part.style.flexGrow = 1000 * Math.max(Math.min(end, until) - Math.max(start, since), 0);
    words.push(`${PHASES[phase] ?? phase} ${duration(seconds)}`);
    start = end;
    return part;
  });
  fill(button, ...parts);
  const hasMissed = round.met_slo === false;
  button.classList.toggle("has-missed", hasMissed);
  button.title = words.join(", ") + (hasMissed ? ", missed the SLO" : "");
  button.ariaLabel = `${user}: ${button.title}`;
}

// The timeline is one stop for the Tab key, and the arrow keys move within it.
$("#rows").addEventListener("focusin", ({ target }) => {
  $("#rows [tabindex='0']")?.setAttribute("tabindex", -1);
  target.tabIndex = 0;
});

$("#rows").addEventListener("keydown", (event) => {
  const { target, key } = event;
  const row = target.closest(".row");
  const nearest = (other) =>
    [...(other?.querySelectorAll("button") ?? [])].sort(
      (a, b) => Math.abs(a.offsetLeft - target.offsetLeft) - Math.abs(b.offsetLeft - target.offsetLeft),
    )[0];
  const moves = {
    ArrowLeft: () => target.previousElementSibling,
    ArrowRight: () => target.nextElementSibling,
    ArrowUp: () => nearest(row.previousElementSibling),
    ArrowDown: () => nearest(row.nextElementSibling),
  };
  if (Object.hasOwn(moves, key)) {
    event.preventDefault();
    moves[key]()?.focus();
  }
});
