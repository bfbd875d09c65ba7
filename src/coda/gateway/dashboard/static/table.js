// Tables whose rows keep their identity between refreshes, and the cells that several of them have.

import { $, el, fill, sync } from "./dom.js";
import { duration, percent, plural } from "./format.js";

const MODES = { active: "", observing: "observing", "stepped-aside": "stepped aside" };

/** `cells` gives the content of an item's cells. `finish` may do more to its row. */
export function drawRows(table, items, keyOf, cells, finish = () => {}) {
  const createRow = () => {
    const row = el("tr");
    for (const heading of $("thead tr", table).cells) {
      row.append(el("td", heading.className));
      row.lastChild.dataset.label = heading.textContent; // A narrow screen shows no heading row.
    }
    return row;
  };
  sync($("tbody", table), items, keyOf, createRow, (row, item) => {
    cells(item).forEach((content, index) => content != null && fill(row.cells[index], ...[content].flat()));
    finish(row, item);
  });
}

/** The cell's button, which is made once, so that it keeps the focus. */
export const buttonIn = (cell, className = "") => $("button", cell) ?? cell.appendChild(el("button", className));

export function attainment({ attainment, num_judged }, target) {
  const node = el("b", attainment != null && attainment < target ? "bad" : "", percent(attainment));
  node.title = `of ${plural(num_judged, "request")}`;
  return node;
}

export const pair = (first, second) => (first == null ? "–" : `${duration(first)} / ${duration(second)}`);

export function policy({ preset, mode, version }) {
  const name = el("bdi", "name", preset || "–");
  if (version) name.title = `Coda ${version}`;
  const note = Object.hasOwn(MODES, mode) ? MODES[mode] : mode;
  return note ? [name, " ", el("bdi", `tag ${mode === "observing" ? "" : "bad"}`, note)] : [name];
}
