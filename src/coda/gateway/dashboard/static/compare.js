// The same figures side by side, for the classes of service and for the policies that workers run.

import { $, el } from "./dom.js";
import { count, percent, plural } from "./format.js";
import { attainment, drawRows, pair, policy } from "./table.js";

export function drawComparisons({ classes, policies, target }) {
  const figures = (group) => [
    count(group.num_requests),
    count(group.num_failing),
    attainment(group, target),
    pair(group.task_mean_s, group.task_p95_s),
    pair(group.ttft_p50_s, group.ttft_p95_s),
    count(group.request_tps),
    percent(group.hit_rate),
  ];
  $("#classes").hidden = !classes.some(({ name }) => name !== "interactive");
  drawRows($("#classes"), classes, (group) => group.name, (group) => [
    [el("b", "", group.name), el("small", "muted", `${count(group.output_tps)} tokens/s in all`)],
    ...figures(group),
  ]);

  const hasModels = new Set(policies.map((group) => group.model)).size > 1;
  $("#policies").hidden = policies.length < 2;
  const keyOf = ({ model, preset, mode }) => JSON.stringify([model, preset, mode]);
  drawRows($("#policies"), policies, keyOf, (group) => [
    [el("b", "", ...policy(group)), members(group, hasModels)],
    ...figures(group),
  ]);
}

function members({ num_workers, num_down, model }, hasModels) {
  const words = num_workers ? plural(num_workers, "worker") : "no worker runs it now";
  const down = num_down ? el("span", "bad", `, ${num_down} down`) : "";
  return el("small", "muted", hasModels ? el("bdi", "", `${model}: `) : "", words, down);
}
