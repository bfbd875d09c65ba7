import { $, el, fill, sized, sync } from "./dom.js";
import { address, count, duration, percent, plural, size } from "./format.js";

const TARGET_ATTAINMENT = 0.9;
const TIERS = ["gpu", "dram", "disk"];
const MODES = { active: "", observing: "observing", "stepped-aside": "stepped aside" };

export function drawWorkers({ workers, policies, is_admin }, setDraining) {
  const numServing = workers.filter((w) => w.is_healthy && !w.is_draining).length;
  $("#workers-summary").textContent = workers.length
    ? `${numServing} of ${workers.length} in service. Figures are of the last 5 minutes`
    : "";
  $("#no-workers").hidden = workers.length > 0;
  $("#workers").hidden = workers.length === 0;
  const hasModels = new Set(policies.map((group) => group.model)).size > 1;
  const compared = policies.length > 1 ? policies : [];
  fill($("#policies"), ...compared.map((group) => policyCard(group, hasModels)));

  // Those in trouble come first. The sort is stable, so the others keep their places.
  const sorted = workers.toSorted((a, b) => a.is_healthy - b.is_healthy);
  sync($("#workers tbody"), sorted, (worker) => worker.url, createRow, (row, worker) => {
    cells(worker).forEach((content, index) => fill(row.cells[index], ...content));
    const button = $("button", row);
    button.hidden = !is_admin;
    button.textContent = worker.is_draining ? "Put back" : "Drain";
    button.ariaLabel = `${button.textContent} ${address(worker.url)}`;
    button.onclick = () => {
      const isLast = numServing === 1 && worker.is_healthy && !worker.is_draining;
      const effect = isLast
        ? "It is the last one in service, so new requests will be refused."
        : "Its open requests finish, and its sessions move to other workers.";
      if (worker.is_draining || confirm(`Drain ${address(worker.url)}? ${effect}`)) {
        setDraining(worker.url, !worker.is_draining);
      }
    };
  });
}

function createRow() {
  const row = el("tr");
  for (const heading of $("#workers thead tr").cells) {
    row.append(el("td", heading.className));
    row.lastChild.dataset.label = heading.textContent;
  }
  row.lastChild.append(el("button"));
  return row;
}

function cells(worker) {
  const [tone, state] = condition(worker);
  return [
    [el("i", `dot ${tone}`), el("bdi", "name", address(worker.url)), el("small", tone, state)],
    policy(worker),
    [worker.num_running == null ? `${count(worker.num_open)} open` : count(worker.num_running)],
    [count(worker.num_waiting)],
    ...TIERS.map((tier) => meter(worker.tiers?.[tier])),
    [attainment(worker)],
    [ttft(worker)],
    [count(worker.output_tps)],
  ];
}

function condition({ is_healthy, is_draining, fault, num_open }) {
  if (!is_healthy) return ["bad", fault ? `Down: it ${fault}` : "Not probed yet"];
  if (is_draining) return ["warn", num_open ? `Draining, ${num_open} open` : "Drained"];
  return ["good", ""];
}

function policy({ preset, mode, version }) {
  const name = el("bdi", "name", preset || "–");
  if (version) name.title = `Coda ${version}`;
  const note = Object.hasOwn(MODES, mode) ? MODES[mode] : mode;
  return note ? [name, " ", el("bdi", `tag ${mode === "observing" ? "" : "bad"}`, note)] : [name];
}

function meter(usage) {
  if (!usage?.[1]) return [el("span", "muted", "–")];
  const [used, capacity] = usage;
  return [
    el("small", "", `${Math.floor((100 * used) / capacity)}% of ${size(capacity)}`),
    el("span", "meter", sized(el("i"), used / capacity)),
  ];
}

function attainment({ attainment, num_judged }) {
  const isLow = attainment != null && attainment < TARGET_ATTAINMENT;
  const node = el("b", isLow ? "bad" : "", percent(attainment));
  node.title = `of ${plural(num_judged, "request")}`;
  return node;
}

const ttft = (figures) =>
  figures.ttft_p50_s == null
    ? "–"
    : `${duration(figures.ttft_p50_s)} / ${duration(figures.ttft_p95_s)}`;

function policyCard(group, hasModels) {
  const figure = (name, value) => el("div", "", el("dt", "", name), el("dd", "", value));
  const workers = plural(group.num_workers, "worker") + (hasModels ? ` of ${group.model}` : "");
  return el(
    "div",
    "card",
    el("h3", "", ...policy(group), " ", el("bdi", "muted", workers)),
    el(
      "dl",
      "",
      figure("SLO", attainment(group)),
      figure("Requests", count(group.num_judged)),
      figure("TTFT p50 / p95", ttft(group)),
      figure("Tokens/s each", count(group.output_tps / group.num_workers)),
    ),
  );
}
