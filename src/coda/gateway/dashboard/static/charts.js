import { $, svg } from "./dom.js";
import { ago, count, duration, percent, plural } from "./format.js";

const HEIGHT = 112;
const MARGIN = { top: 8, right: 4, bottom: 20, left: 46 };

const CHARTS = [
  {
    id: "attainment",
    lines: ["attainment"],
    format: percent,
    top: 1,
    note: (now) => `of ${plural(now.num_judged, "request")} in 30 s`,
  },
  { id: "throughput", lines: ["output_tps"], format: count, note: () => "output tokens/s" },
  {
    id: "ttft",
    lines: ["ttft_p50_s", "ttft_p95_s"],
    format: duration,
    note: (now) => `p50, and ${duration(now.ttft_p95_s)} p95`,
  },
];

let redraw = () => {};
addEventListener("resize", () => redraw());

export function drawCharts(state, span) {
  const [base, perThousand, between] = state.slo;
  $("#slo").textContent =
    `SLO: first token within ${duration(base / 1000)} + ${perThousand} ms per 1,000 prompt ` +
    `tokens, then ${between} ms a token`;
  redraw = () => CHARTS.forEach((chart) => drawChart(chart, state, span));
  redraw();
}

/** The least round number from `value` up whose half is round too. */
function roundTop(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= value * (1 - 1e-9));
}

function drawChart({ id, lines, format, note, top }, { history, now }, span) {
  const figure = $(`#${id}`);
  const latest = history.at(-1);
  const headline = latest[lines[0]];
  $("strong", figure).textContent = format(headline);
  $("p span", figure).textContent = headline == null ? "nothing in the last 30 s" : note(latest);

  const plot = $("svg", figure);
  const right = plot.clientWidth - MARGIN.right;
  const bottom = HEIGHT - MARGIN.bottom;
  const values = history.flatMap((point) => lines.map((line) => point[line] ?? 0));
  top ??= roundTop(Math.max(...values) || 2);
  const x = (at) => right - ((now - at) / span) * (right - MARGIN.left);
  const y = (value) => bottom - (value / top) * (bottom - MARGIN.top);
  const label = (text, x, y, anchor) => svg("text", { x, y, "text-anchor": anchor }, text);

  const grid = [0, top / 2, top].flatMap((value) => [
    svg("path", { class: "grid", d: `M${MARGIN.left} ${y(value)}H${right}` }),
    label(value ? format(value) : "0", MARGIN.left - 6, y(value) + 4, "end"),
  ]);
  const paths = lines.map((line, index) => {
    const steps = history.map((point, at) => {
      if (point[line] == null) return "";
      const place = `${x(point.at).toFixed(1)} ${y(point[line]).toFixed(1)}`;
      return history[at - 1]?.[line] == null ? `M${place}h0` : `L${place}`;
    });
    return svg("path", { class: `line ${index ? "second" : "first"}`, d: steps.join("") });
  });
  const known = history.map((point) => point[lines[0]]).filter((value) => value != null);
  const range = `from ${format(Math.min(...known))} to ${format(Math.max(...known))}`;
  plot.setAttribute("aria-label", `Last ${duration(span)}: ${known.length ? range : "no data"}`);
  plot.replaceChildren(
    ...grid,
    label(ago(span), MARGIN.left, HEIGHT - 3, "start"),
    label("now", right, HEIGHT - 3, "end"),
    ...paths,
  );
}
