// The requests that match the search or, without one, the latest that did not go well.

import { $, el, fill } from "./dom.js";
import { duration, moment } from "./format.js";
import { buttonIn, drawRows } from "./table.js";
import { view } from "./view.js";

export function drawList(state, open) {
  const { listed, sees_all, is_in_file } = state;
  const isSearch = view.find.trim() !== "";
  const whose = sees_all ? "" : ", yours only";
  $("#requests-summary").textContent =
    (isSearch ? "The latest that match" : "The latest that were late, stalled, refused or failed") + whose;
  $("#requests").hidden = listed.length === 0;
  $("#no-requests").hidden = listed.length > 0;
  const reach = is_in_file ? "" : " This gateway has no history file, so it keeps only recent requests.";
  $("#no-requests").textContent = isSearch
    ? `No request${sees_all ? "" : " of yours"} has this id, and nothing in this span matches.${reach}`
    : "None in this span.";
  const cells = (request) => [
    null,
    moment(request.at, state),
    el("bdi", "name", request.user),
    el("span", request.tone, request.outcome),
    duration(request.duration_s),
    el("bdi", "", request.largest_part || "–"),
  ];
  drawRows($("#requests"), listed, (request) => request.row, cells, (row, request) => {
    const button = buttonIn(row.firstChild, "link name");
    fill(button, request.request_id);
    button.onclick = () => open(request.row);
  });
}
