// The live chart: a panel for each logged value, drawn by plotly.js. See chart/__init__.py.

import { Curves } from "./curves.js";

const BUCKETS = 400;
const MAX_PANELS = 24;
const MAX_IN_LEGEND = 8;
const [LINE, GREY, BAD] = ["#3d8bd9", "#888888", "#e5484d"];
const RANK_COLOURS = [LINE, "#d98a0b", "#2f9e6b", "#a26bd6", "#d6609f", "#1fa5b5", "#9a8a2e", BAD];
const DASHES = ["solid", "dash", "dot", "dashdot"];
const SIGNS = {
  visit: ["▼", "triangle-down", "#d98a0b"],
  snapshot: ["■", "square", "#2f9e6b"],
  restore: ["◀", "triangle-left", "#a26bd6"],
  "not finite": ["✕", "x", BAD],
};
const CONFIG = { displayModeBar: false, responsive: true, doubleClick: false, showTips: false, typesetMath: false };

let Plotly;

/** It comes from the kernel's own package, and leaves any other copy in the page alone. */
function loadPlotly(bytes) {
  const [module, theirs] = [{ exports: {} }, window.Plotly];
  new Function("module", "exports", "define", new TextDecoder().decode(bytes))(module, module.exports);
  Plotly = module.exports;
  window.Plotly = theirs;
}

function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

export class Chart {
  curves = new Curves();
  about = { keys: [], marks: [] };
  panels = new Map();
  window = null; // The steps that the user has zoomed to.
  restUntil = 0;

  constructor() {
    const checkbox = (words) => {
      const box = Object.assign(make("input", ""), { type: "checkbox", onchange: () => this.draw() });
      return [box, make("label", "", box, words)];
    };
    let byRank, log;
    [this.byRank, byRank] = checkbox("a line per rank");
    [this.log, log] = checkbox("log scale");
    this.grid = make("div", "nbdist-panels");
    this.legend = make("span", "nbdist-legend");
    this.stamp = make("span", "nbdist-stamp");
    const hint = make("span", "nbdist-hint", "Drag to zoom, double-click to see all.");
    const footer = make("div", "nbdist-legend", this.legend, this.stamp);
    this.element = make("div", "nbdist-chart", make("div", "nbdist-controls", byRank, log, hint), this.grid, footer);
    new ResizeObserver(() => this.refresh()).observe(this.grid);
  }

  update(message, [bytes]) {
    if (message.name === "plotly") return Plotly ?? loadPlotly(bytes);
    if (message.at === 0) this.curves = new Curves();
    else if (!this.about.name) return; // After a reload, the kernel is about to send it all.
    if (bytes) this.curves.read(ArrayBuffer.isView(bytes) ? new DataView(bytes.buffer, bytes.byteOffset, bytes.byteLength) : new DataView(bytes));
    this.about = message;
    this.stamp.textContent = message.stamp;
    this.refresh();
  }

  /** Soon, and so rarely that drawing takes a small share of the page's time. */
  refresh() {
    this.timer ??= setTimeout(() => {
      this.timer = null;
      this.draw();
    }, this.restUntil - performance.now());
  }

  draw() {
    if (!Plotly || !this.element.isConnected) return;
    const began = performance.now();
    const shown = new Set();
    for (const [key, series] of [...this.curves.series].slice(0, MAX_PANELS)) this.drawPanel(key, series, shown);
    const words = this.byRank.checked ? [] : ["line: mean", "band: least to greatest"];
    if (shown.has("undone")) words.push("grey: run again later");
    for (const [kind, [sign]] of Object.entries(SIGNS)) if (shown.has(kind)) words.push(`${sign} ${kind}`);
    if (this.log.checked && shown.has("not positive")) words.push("A log scale leaves out values of 0 and below.");
    if (this.curves.series.size > MAX_PANELS) words.push(`${this.curves.series.size - MAX_PANELS} more are not drawn`);
    this.legend.replaceChildren(...[...words, this.about.note].filter(Boolean).map((text) => make("span", "", text)));
    this.restUntil = performance.now() + 5 * (performance.now() - began);
  }

  panel(key) {
    if (!this.panels.has(key)) {
      const panel = { latest: make("span", ""), plot: make("div", "nbdist-plot") };
      const caption = make("div", "nbdist-caption", make("b", "", this.about.keys[key]), " ", panel.latest);
      this.grid.append(make("div", "nbdist-panel", caption, panel.plot));
      this.panels.set(key, panel);
    }
    return this.panels.get(key);
  }

  drawPanel(key, series, shown) {
    const { latest, plot } = this.panel(key);
    const { first, last } = this.curves;
    const margin = Math.max((last - first) * 0.02, 0.5);
    const [from, to] = this.window ?? [first - margin, last + margin];
    const { lines, bad } = series.thin(from, to, BUCKETS, this.byRank.checked);
    const { step, sum, count } = series.last;
    const notFinite = series.bad ? `, ${series.bad.toLocaleString("en")} not finite` : "";
    latest.textContent = `${Number((sum / count).toPrecision(4))} at step ${step.toLocaleString("en")}${notFinite}`;

    const traces = [];
    if (lines.has("undone")) traces.push(...band(lines.get("undone"), GREY, "run again")), shown.add("undone");
    if (lines.has("all")) traces.push(...band(lines.get("all"), LINE, "mean"));
    const ranks = [...lines.keys()].filter(Number.isInteger).sort((a, b) => a - b);
    traces.push(...ranks.map((rank) => rankLine(lines.get(rank), rank, ranks.length <= MAX_IN_LEGEND)));
    if (traces.some((trace) => trace.y.some((y) => y <= 0))) shown.add("not positive");
    const marks = this.about.marks.map(([kind, text, step]) => ({ kind, text, step }));
    marks.push(...bad.map((each) => ({ ...each, kind: "not finite" })));
    for (const kind of Object.keys(SIGNS)) {
      const some = marks.filter((mark) => mark.kind === kind && from <= mark.step && mark.step <= to);
      if (some.length) traces.push(signs(some, kind)), shown.add(kind);
    }

    const isNew = !plot.data;
    Plotly.react(plot, traces, layout(plot, [from, to], scale(traces, this.log.checked), ranks.length), CONFIG);
    if (!isNew) return;
    const zoom = (steps) => ((this.window = steps), this.draw());
    plot.on("plotly_doubleclick", () => zoom(null));
    plot.on("plotly_relayout", (change) => {
      if ("xaxis.range[0]" in change || "xaxis.range[1]" in change) zoom([...plot.layout.xaxis.range]);
    });
  }
}

function band(buckets, colour, name) {
  const { x, mean, least, most } = buckets.band();
  // The band has an outline, so that a spike of one step shows.
  const edge = { x, mode: "lines", line: { color: `${colour}88`, width: 0.8 }, hoverinfo: "skip", showlegend: false };
  return [
    { ...edge, y: least },
    { ...edge, y: most, fill: "tonexty", fillcolor: `${colour}30` },
    {
      x,
      y: mean,
      name,
      mode: x.length < 30 ? "lines+markers" : "lines",
      line: { color: colour, width: 1.6 },
      marker: { size: 4 },
      customdata: least.map((each, i) => [each, most[i]]),
      hovertemplate: `${name} %{y:.4~g} (%{customdata[0]:.4~g} to %{customdata[1]:.4~g})<extra></extra>`,
      showlegend: false,
    },
  ];
}

function rankLine(buckets, rank, showlegend) {
  const { x, y } = buckets.zigzag();
  const line = { color: RANK_COLOURS[rank % RANK_COLOURS.length], dash: DASHES[rank % DASHES.length], width: 1.2 };
  const hovertemplate = `rank ${rank}: %{y:.4~g}<extra></extra>`;
  return { x, y, line, showlegend, hovertemplate, name: `rank ${rank}`, mode: x.length < 30 ? "lines+markers" : "lines" };
}

function signs(marks, kind) {
  const [, symbol, color] = SIGNS[kind];
  return {
    x: marks.map((mark) => mark.step),
    y: marks.map(() => (["snapshot", "restore"].includes(kind) ? 0.25 : 0.72)),
    text: marks.map((mark) => mark.text),
    name: kind,
    yaxis: "y2",
    mode: "markers",
    marker: { symbol, color, size: kind === "snapshot" ? 5 : 9 },
    hovertemplate: `%{text}<extra></extra>`,
    showlegend: false,
  };
}

function scale(traces, logarithmic) {
  if (!logarithmic) return { type: "linear" };
  const values = traces.flatMap((trace) => (trace.yaxis ? [] : trace.y.filter((y) => y > 0)));
  const ratio = values.reduce((a, b) => Math.max(a, b), 0) / values.reduce((a, b) => Math.min(a, b), Infinity);
  // Over about one decade plotly would label every digit, on top of each other.
  return ratio > 4 && ratio < 100 ? { type: "log", dtick: "D2" } : { type: "log" };
}

function layout(plot, range, scale, rankLines) {
  const { color, fontFamily } = getComputedStyle(plot);
  const isDark = Number(/\d+/.exec(color)[0]) > 127; // The text is light.
  const axis = { gridcolor: "rgba(128,128,128,0.22)", zeroline: false, automargin: true };
  return {
    width: plot.clientWidth || undefined,
    height: plot.clientHeight || undefined,
    font: { color, family: fontFamily, size: 11 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    margin: { l: 44, r: 8, t: 2, b: 34 },
    hovermode: rankLines > MAX_IN_LEGEND ? "closest" : "x unified",
    hoverlabel: { bgcolor: isDark ? "#222" : "#fff", font: { color } },
    showlegend: rankLines > 0 && rankLines <= MAX_IN_LEGEND,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    xaxis: { ...axis, range, title: { text: "step", standoff: 4 }, hoverformat: ",.0f", showspikes: false },
    yaxis: { ...axis, domain: [0, 0.84], fixedrange: true, ...scale, tickformat: ".4~g", nticks: 5 },
    yaxis2: { domain: [0.84, 1], range: [0, 1], fixedrange: true, visible: false },
  };
}
