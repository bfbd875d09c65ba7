// One request's explanation. The gateway writes the sentences, which `coda why` prints too.

import { call } from "./api.js";
import { $, el, fill, sized } from "./dom.js";
import { duration } from "./format.js";
import { changeView, view } from "./view.js";

const dialog = $("#request");
let shownRow = null;
let opener = null;

export function openRequest(row) {
  changeView({ row });
  refreshRequest();
}

export async function refreshRequest() {
  const { row } = view;
  if (!row) return dialog.close();
  if (row !== shownRow) fill($("#request-body"), el("p", "placeholder", "Loading…"));
  shownRow = row;
  if (!dialog.open) {
    opener = document.activeElement;
    opener.home = opener.closest("[data-home]");
    dialog.showModal();
  }
  const content = await call("dashboard/request", { row }).then(describe, (error) => [
    el("p", "placeholder bad", error.message),
  ]);
  if (row === view.row) fill($("#request-body"), ...content);
}

function close() {
  changeView({ row: "" });
  shownRow = null;
  dialog.close();
  // The browser gives the focus back to what opened the dialog, unless that has left the page.
  if (opener && !opener.isConnected) opener.home?.focus({ preventScroll: true });
}

dialog.addEventListener("cancel", close);
dialog.addEventListener("click", ({ target }) => {
  if (target === dialog || target.id === "close-request") close(); // The first is the backdrop.
});

function describe({ tone, verdict, parts, circumstances, facts, at }) {
  const arrived = new Date(at * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "long" });
  const rows = [["Arrived", arrived], ...facts];
  return [
    el("p", `verdict ${tone}`, el("bdi", "", verdict)),
    el("h3", "", "Where the time went"),
    el("ul", "causes", ...causes(parts)),
    el("p", "", ...circumstances.flatMap((sentence) => [el("bdi", "", sentence), " "])),
    el("h3", "", "Details"),
    el("dl", "facts", ...rows.flatMap(([name, value]) => [el("dt", "", name), el("dd", "", el("bdi", "", value))])),
  ];
}

function causes(parts) {
  const longest = Math.max(...parts.map((part) => part.s));
  return parts.map(({ title, activity, kind, s }) =>
    el(
      "li",
      s === longest ? "longest" : "",
      el("span", "", el("bdi", "", title), " ", el("small", "muted", activity)),
      el("span", "number", duration(s)),
      el("span", "meter", sized(el("i", kind), s / longest)),
    ),
  );
}
