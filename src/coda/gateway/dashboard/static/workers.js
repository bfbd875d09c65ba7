import { $, el, sized } from "./dom.js";
import { address, count, percent, size } from "./format.js";
import { attainment, buttonIn, drawRows, pair, policy } from "./table.js";
import { changeView, view } from "./view.js";

const TIERS = ["gpu", "dram", "disk"];
const MAX_PLAIN_NAME = 22;
const byText = new Intl.Collator("en", { numeric: true }).compare;

const pending = new Set();
let redraw = () => {};

for (const button of document.querySelectorAll("#workers th button")) {
  button.addEventListener("click", () => {
    const field = button.dataset.sort;
    changeView({ sort: view.sort === field ? `-${field}` : view.sort === `-${field}` ? "" : field });
    redraw();
  });
}

export function drawWorkers(state, setDraining) {
  redraw = () => drawWorkers(state, setDraining);
  const { workers, is_admin, target } = state;
  const numServing = workers.filter((w) => w.is_healthy && !w.is_draining).length;
  $("#workers-summary").textContent = workers.length ? `${numServing} of ${workers.length} in service` : "";
  $("#no-workers").hidden = workers.length > 0;
  $("#workers").hidden = workers.length === 0;
  for (const button of document.querySelectorAll("#workers th button")) {
    const order = { [button.dataset.sort]: "ascending", [`-${button.dataset.sort}`]: "descending" };
    button.parentNode.ariaSort = Object.hasOwn(order, view.sort) ? order[view.sort] : null;
  }
  const nameOf = namer(workers.map((worker) => address(worker.url)));
  const cells = (worker) => [
    title(worker, nameOf),
    [...policy(worker), drafts(worker.drafts)],
    [count(worker.load), worker.num_waiting ? el("small", "muted", `${count(worker.num_waiting)} waiting`) : ""],
    ...TIERS.map((tier) => meter(worker.tiers?.[tier])),
    attainment(worker, target),
    pair(worker.ttft_p50_s, worker.ttft_p95_s),
    percent(worker.hit_rate),
    count(worker.output_tps),
  ];
  drawRows($("#workers"), sorted(workers), (worker) => worker.url, cells, (row, worker) => {
    const button = buttonIn(row.lastChild);
    const { url, is_draining } = worker;
    button.hidden = !is_admin || worker.is_leaving;
    button.textContent = is_draining ? "Put back" : "Drain";
    button.ariaLabel = `${button.textContent} ${address(url)}`;
    button.ariaDisabled = pending.has(url);
    button.onclick = async (event) => {
      // The second click of a double click would meet a button that now does the opposite.
      if (event.detail > 1 || pending.has(url)) return;
      const effect =
        numServing === 1 && worker.is_healthy
          ? "It is the last one in service, so new requests will be refused."
          : "Its open requests finish, and its sessions move to other workers.";
      if (!is_draining && !confirm(`Drain ${address(url)}? ${effect}`)) return;
      pending.add(url);
      redraw();
      await setDraining(url, !is_draining);
      pending.delete(url);
      redraw();
    };
  });
}

/** Unless the reader has chosen a column, those that are down come first. */
function sorted(workers) {
  const field = view.sort.replace("-", "");
  const sign = view.sort.startsWith("-") ? -1 : 1;
  const valueOf = (worker) =>
    TIERS.includes(field) ? worker.tiers?.[field]?.reduce((used, all) => (all ? used / all : null)) : worker[field];
  return workers.toSorted((a, b) => {
    const [x, y] = [valueOf(a), valueOf(b)];
    if (!field) return a.is_healthy - b.is_healthy;
    if (x == null || y == null) return (x == null) - (y == null);
    return sign * (typeof x === "string" ? byText(x, y) : x - y);
  });
}

/** A long name is never cut. What all the names share is faint, so that the rest stands out. */
function namer(names) {
  const words = (name) => name.split(/(?<=[-.:/])|(?=[-.:/])/);
  const lists = names.map(words);
  const numShared = (pick) => {
    const index = lists[0].findIndex((_, i) => lists.some((list) => pick(list, i) !== pick(lists[0], i)));
    return Math.max(index, 0);
  };
  const isPlain = names.every((name) => name.length <= MAX_PLAIN_NAME);
  const head = isPlain ? 0 : numShared((list, i) => list[i]);
  const tail = isPlain ? 0 : numShared((list, i) => list.at(-1 - i));
  return (name) => {
    const list = words(name);
    const end = Math.max(list.length - tail, head);
    const [before, own, after] = [[0, head], [head, end], [end]].map((cut) => list.slice(...cut).join(""));
    return el("bdi", "host", el("span", "muted", before), el(head + tail ? "b" : "span", "", own), el("span", "muted", after));
  };
}

function title(worker, nameOf) {
  const [tone, state] = condition(worker);
  return [el("i", `dot ${tone}`), nameOf(address(worker.url)), el("small", tone, state)];
}

function condition({ is_healthy, is_draining, is_leaving, fault, num_open }) {
  if (is_leaving) return ["warn", `Being removed from the list of workers, ${num_open} open`];
  if (!is_healthy) return ["bad", fault ? `${is_draining ? "Drained and down" : "Down"}: it ${fault}` : "Not probed yet"];
  if (is_draining) return ["warn", num_open ? `Draining, ${num_open} open` : "Drained"];
  return ["good", ""];
}

function drafts(speculation) {
  if (!speculation) return "";
  const { method, tokens_per_step, accepted } = speculation;
  const node = el("small", "muted", `${tokens_per_step.toFixed(1)} tokens a step`);
  node.title = `Speculation by ${method}: ${percent(accepted)} of its drafts were accepted`;
  return node;
}

function meter(usage) {
  if (!usage?.[1]) return el("span", "muted", "–");
  const [used, capacity] = usage;
  return [
    el("small", "", `${Math.floor((100 * used) / capacity)}% of ${size(capacity)}`),
    el("span", "meter", sized(el("i"), used / capacity)),
  ];
}
