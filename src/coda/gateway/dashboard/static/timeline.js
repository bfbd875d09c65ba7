import { $, el, fill, sized, sync } from "./dom.js";
import { ago, count, duration } from "./format.js";

const PHASES = { unknown: "not broken down" };
const NUM_TICKS = { 60: 4, 300: 5, 900: 3 };

export function drawTimeline({ sessions, now, sees_all }, { timeline_s: span, find }, open) {
  const { total, shown } = sessions;
  const whose = sees_all ? "" : ", yours only";
  $("#sessions-summary").textContent =
    total > shown.length
      ? `The ${shown.length} of ${count(total)} that waited longest${whose}`
      : total ? `${count(total)} active${whose}` : "";
  $("#timeline").hidden = total === 0;
  $("#no-sessions").hidden = total > 0;
  $("#no-sessions").textContent = find
    ? `Nothing in the last ${duration(span)} matches.`
    : `No requests${sees_all ? "" : " of yours"} in the last ${duration(span)}. ` +
      "To point an agent here, run: coda connect claude, codex or opencode.";

  const ticks = Array.from({ length: NUM_TICKS[span] + 1 }, (_, i) => span * i / NUM_TICKS[span]);
  fill($("#axis"), ...ticks.reverse().map((seconds) => el("span", "", ago(seconds))));

  const since = now - span;
  const place = (node, start, end) => {
    start = Math.max(start, since);
    node.style.left = `${(100 * (start - since)) / span}%`;
    sized(node, (end - start) / span);
  };
  const createRow = () => el("div", "row", el("div", "label"), el("div", "track", el("div"), el("div")));
  sync($("#rows"), shown, (session) => session.key, createRow, (row, session) => {
    const { user, name, rounds } = session;
    fill($(".label", row), el("bdi", "name", user), el("span", "muted", name));
    $(".label", row).title = user;
    const [tools, requests] = $(".track", row).children;
    const calls = rounds.filter((round) => round.tools.length && round.next_at > since);
    sync(tools, calls, (round) => round.serial, () => el("span", "tool-call"), (node, round) => {
      place(node, endOf(round), round.next_at);
      node.title = `${round.tools.join(", ")}: ${duration(Math.max(round.next_at - endOf(round), 0))}`;
    });
    const visible = rounds.filter((round) => endOf(round) >= since);
    sync(requests, visible, (round) => round.serial, createRound, (button, round) => {
      place(button, round.started_at, endOf(round));
      drawRound(button, round, since, user);
      button.onclick = () => open(round.serial);
    });
  });
  if (!$("#rows [tabindex='0']")) $("#rows button")?.setAttribute("tabindex", 0);
}

const endOf = (round) => round.phases.at(-1)[1];

function createRound() {
  const button = el("button", "round");
  button.tabIndex = -1;
  return button;
}

function drawRound(button, round, since, user) {
  const words = [];
  let start = round.started_at;
  const parts = round.phases.map(([phase, end]) => {
    const part = el("i", phase);
    part.style.flexGrow = 1000 * Math.max(end - Math.max(start, since), 0);
    words.push(`${PHASES[phase] ?? phase} ${duration(end - start)}`);
    start = end;
    return part;
  });
  fill(button, ...parts);
  const hasMissed = round.meets_slo === false;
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
