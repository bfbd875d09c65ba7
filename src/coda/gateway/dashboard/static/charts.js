import { $, el, fill, sized, svg } from "./dom.js";
import { count, duration, moment, percent, plural, spanName, tick } from "./format.js";
import { view } from "./view.js";

const HEIGHT = 104;
const MARGIN = { top: 8, right: 4, bottom: 20, left: 50 };
const MIN_ZOOM_S = 300;
const MAX_PARTS = 5;

// A chart's headline is of the whole span, or of the step that the pointer is on.
const CHARTS = [
  {
    id: "tasks",
    headline: "task_mean_s",
    lines: ["task_p50_s", "task_p95_s"],
    format: duration,
    note: (f) => `mean of ${plural(f.num_tasks, "task")}, ${duration(f.task_p95_s)} p95`,
  },
  {
    id: "attainment",
    lines: ["attainment"],
    format: percent,
    top: 1,
    hasTarget: true,
    note: (f, target) => `of ${plural(f.num_judged, "request")}, target ${percent(target)}`,
  },
  {
    id: "ttft",
    lines: ["ttft_p50_s", "ttft_p95_s"],
    format: duration,
    note: (f) => `p50, and ${duration(f.ttft_p95_s)} p95`,
  },
  { id: "throughput", lines: ["output_tps"], format: count, note: () => "output tokens/s" },
  { id: "hits", lines: ["hit_rate"], format: percent, top: 1, note: () => "of prompt tokens" },
];

let redraw = () => {};
addEventListener("resize", () => redraw());

export function drawCharts(state, zoom) {
  const [base, perThousand, between] = state.slo;
  $("#slo").textContent =
    `SLO: first token within ${duration(base / 1000)} + ${perThousand} ms per 1,000 prompt ` +
    `tokens, then ${between} ms a token`;
  const hasClasses = !$("#class").hidden;
  for (const label of document.querySelectorAll(".of-class")) {
    label.textContent = hasClasses ? `, ${view.class}` : "";
  }
  redraw = () => CHARTS.forEach((chart) => drawChart(chart, state, zoom));
  redraw();
  drawParts(state.parts);
}

/** The least round number from `value` up whose half is round too. */
function roundTop(value, format) {
  if (format === duration && value > 100) return 60 * roundTop(value / 60);
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= value * (1 - 1e-9));
}

function drawChart(chart, state, zoom) {
  const { id, lines, format, note, hasTarget, headline = lines[0] } = chart;
  const { points, since, until, step, target } = state;
  const figure = $(`#${id}`);
  const plot = $("svg", figure);
  const right = plot.clientWidth - MARGIN.right;
  const bottom = HEIGHT - MARGIN.bottom;
  const highest = Math.max(0, ...points.flatMap((point) => lines.map((line) => point[line] ?? 0)));
  const top = chart.top ?? roundTop(format === count ? Math.max(highest, 2) : highest || 2, format);
  const x = (at) => MARGIN.left + Math.min(Math.max((at - since) / (until - since), 0), 1) * (right - MARGIN.left);
  const y = (value) => bottom - (value / top) * (bottom - MARGIN.top);
  const label = (text, x, y, anchor) => svg("text", { x, y, "text-anchor": anchor }, text);
  const level = (value, name) => svg("path", { class: name, d: `M${MARGIN.left} ${y(value)}H${right}` });

  const grid = [0, top / 2, top].flatMap((value) => [
    level(value, "grid"),
    label(value ? format(value) : "0", MARGIN.left - 6, y(value) + 4, "end"),
  ]);
  const paths = lines.map((line, index) => {
    const steps = points.map((point, at) => {
      if (point[line] == null) return "";
      const place = `${x(point.at + step / 2).toFixed(1)} ${y(point[line]).toFixed(1)}`;
      return points[at - 1]?.[line] == null ? `M${place}h0` : `L${place}`;
    });
    return svg("path", { class: `line ${index ? "second" : "first"}`, d: steps.join("") });
  });
  const known = points.map((point) => point[lines[0]]).filter((value) => value != null);
  const range = `from ${format(Math.min(...known))} to ${format(Math.max(...known))}`;
  plot.ariaLabel = `Over ${spanName(Math.round(until - since))}: ${known.length ? range : "no data"}`;
  const cursor = svg("path", { class: "cursor" });
  plot.replaceChildren(
    ...grid,
    ...(hasTarget ? [level(target, "target")] : []),
    label(tick(since, state), MARGIN.left, HEIGHT - 3, "start"),
    label(view.until ? tick(until, state) : "now", right, HEIGHT - 3, "end"),
    ...paths.reverse(),
    cursor,
  );

  const timeAt = (offset) => since + ((offset - MARGIN.left) / (right - MARGIN.left)) * (until - since);
  const readOut = () => {
    const at = timeAt(plot.pointerX);
    const point = points.find((point) => point.at <= at && at < point.at + step);
    const figures = point ?? state.total;
    const value = figures[headline];
    cursor.setAttribute("d", point ? `M${x(point.at + step / 2)} ${MARGIN.top}V${bottom}` : "");
    fill($("strong", figure), format(value));
    $("strong", figure).className = hasTarget && value != null && value < target ? "bad" : "";
    const words = value == null ? "nothing to measure" : note(figures, target);
    fill($("p span", figure), point ? `${moment(point.at, state)}: ${words}` : words);
  };
  const offsetOf = (event) => event.clientX - plot.getBoundingClientRect().left;
  plot.onpointermove = plot.onpointerleave = (event) => {
    plot.pointerX = event.type === "pointermove" ? offsetOf(event) : undefined;
    readOut();
  };
  plot.onclick = (event) => {
    const span = Math.max(Math.round((until - since) / 8 / 60) * 60, MIN_ZOOM_S);
    const end = Math.min(Math.max(timeAt(offsetOf(event)), since) + span / 2, state.now);
    zoom(span, Math.ceil(end / 60) * 60);
  };
  readOut();
}

function drawParts(parts) {
  const total = parts.reduce((sum, part) => sum + part.s, 0);
  const rows = parts.slice(0, MAX_PARTS).map(({ title, activity, kind, s }) => {
    const bar = el("span", "meter", sized(el("i", kind), s / total));
    const row = el("li", "", el("bdi", "name", title), bar, el("span", "number", percent(s / total)));
    row.title = `Time spent ${activity}`;
    return row;
  });
  fill($("#parts ul"), ...(rows.length ? rows : [el("li", "muted", "No request has ended.")]));
}
