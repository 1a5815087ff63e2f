// The live chart, drawn by plotly.js. The kernel chooses its panels, in chart/layout.py.

import { Points } from "./curves.js";

const MAX_IN_HOVER = 8;
const MAX_BAND_POINTS = 1600; // Of a panel. With many runs, neighbours are joined.
const FEW = 30; // A curve of fewer points shows each.
const [GREY, BAD] = ["#888888", "#e5484d"];
const DASHES = [["solid", "───"], ["6px,4px", "─ ─"], ["2px,3px", "┄┄┄"], ["7px,3px,2px,3px", "─·─"]];
const BEST = { "-1": "best ↓", 0: "range", 1: "best ↑" };
const SIGNS = {
  visit: ["▼", "triangle-down", "#d98a0b"],
  snapshot: ["■", "square", "#2f9e6b"],
  restore: ["◀", "triangle-left", "#a26bd6"],
  "not finite": ["✕", "x", BAD],
};
const CONFIG = { displayModeBar: false, doubleClick: false, showTips: false, typesetMath: false, showAxisRangeEntryBoxes: false };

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

const number = (value) => String(Number(value.toPrecision(4)));
const whole = (value) => value.toLocaleString("en");
const inPlot = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/%/g, "&#37;"); // It reads tags and templates.
const range = ({ least, most }) => (least < most ? `${number(least)} to ${number(most)}` : least === most ? number(least) : "");

export class Chart {
  points = new Points();
  series = new Map(); // By key, and then by run.
  panels = new Map(); // By name.
  hidden = new Set(); // Runs' names.
  zoom = new Map(); // The x and y ranges, by panel. "" stands for all that share their x axis.
  restUntil = 0;

  constructor() {
    this.controls = make("div", "nbdist-controls");
    const input = (words, settings) => {
      const box = Object.assign(make("input", ""), { oninput: () => this.draw() }, settings);
      this.controls.append(make("label", "", box, words));
      return box;
    };
    this.byRank = input("a line per rank", { type: "checkbox" });
    this.log = input("log scale", { type: "checkbox", oninput: () => this.unzoom(1) });
    this.byTime = input("by time", { type: "checkbox", oninput: () => this.unzoom(0) });
    this.smooth = input("smoothing", { type: "range", min: 0, max: 0.99, step: 0.01, value: 0 });
    this.controls.append(make("span", "nbdist-hint", "Drag to zoom, double-click to see all."));
    this.runs = make("div", "nbdist-runs");
    this.grid = make("div", "nbdist-panels");
    this.legend = make("span", "nbdist-legend");
    this.stamp = make("span", "nbdist-stamp");
    this.element = make("div", "nbdist-chart", this.controls, this.runs, this.grid, make("div", "nbdist-legend", this.legend, this.stamp));
    new ResizeObserver(() => this.refresh()).observe(this.grid);
  }

  update(message, [bytes]) {
    if (message.name === "plotly") return Plotly ?? loadPlotly(bytes);
    if (message.at === 0) [this.points, this.series, this.begun] = [new Points(), new Map(), true];
    else if (!this.begun) return; // After a reload, the kernel is about to send it all.
    if (bytes) this.points.read(ArrayBuffer.isView(bytes) ? new DataView(bytes.buffer, bytes.byteOffset, bytes.byteLength) : new DataView(bytes));
    if (!(this.isWhole = Boolean(message.layout))) return;
    if (!this.layout) {
      const { log, time, smooth, zoom } = message.view;
      [this.log.checked, this.byTime.checked, this.smooth.value, this.zoom] = [log, time, smooth, new Map(Object.entries(zoom))];
    }
    this.layout = message.layout;
    this.stamp.textContent = message.stamp;
    if (message.stamp === "live") this.refresh();
    else this.draw(); // What says that it is final must not show an earlier state.
  }

  /** Soon, and so rarely that drawing takes a small share of the page's time. */
  refresh() {
    this.timer ??= setTimeout(() => {
      this.timer = null;
      this.draw();
    }, this.restUntil - performance.now());
  }

  /** Forget the ranges of one axis, 0 or 1, which would now mean something else. */
  unzoom(axis) {
    for (const ranges of this.zoom.values()) ranges[axis] = null;
    this.draw();
  }

  draw() {
    if (!Plotly || !this.isWhole || !this.element.isConnected) return;
    const began = performance.now();
    const { runs, panels, notes, tracks } = this.layout;
    for (const line of panels.flatMap((panel) => panel.lines)) this.series.set(line.key, this.points.series(line, tracks, this.series.get(line.key)));
    this.shown = runs.filter((run) => runs.length === 1 || !this.hidden.has(run.name));
    this.drawRuns();
    this.arrange(); // All of them first, since a new panel narrows the others.
    const widths = panels.map(({ name }) => this.panels.get(name).plot.clientWidth);
    const seen = new Set();
    panels.forEach((panel, at) => panel.plotted && widths[at] && this.drawPlot(panel, widths[at], seen));
    panels.forEach((panel) => this.drawScores(panel));

    const words = this.byRank.checked ? [] : ["line: mean", "band: least to greatest"];
    if (seen.has("undone")) words.push("thin grey: undone by a restore");
    for (const [kind, [sign]] of Object.entries(SIGNS)) if (seen.has(kind)) words.push(`${sign} ${kind}`);
    if (seen.has("not positive")) words.push("A log scale leaves out values of 0 and below.");
    const command = this.command();
    const spans = [...words, ...notes].map((text) => make("span", "", text));
    if (command) spans.push(make("span", "", "To save this view: ", make("code", "", command)));
    if (spans.map((span) => span.textContent).join("") !== this.legend.textContent) this.legend.replaceChildren(...spans);
    this.restUntil = performance.now() + 5 * (performance.now() - began);
  }

  /** The command whose picture and text show what the user has chosen here, if that is anything. */
  command() {
    const { runs, panels, isAll } = this.layout;
    const flags = [+this.smooth.value && `--smooth ${this.smooth.value}`, this.byTime.checked && "--time", this.log.checked && "--log"];
    for (const [name, ranges] of this.zoom) {
      const panel = panels.find((each) => each.name === name && each.plotted);
      const text = ranges.map((ends) => ends?.map((end) => Number(end.toPrecision(8))).join(":") ?? "").join(",").replace(/,$/, "");
      if (text && (panel || !name)) flags.push(`--zoom=${panel ? `${panel.word}=` : ""}${text}`);
    }
    const hides = this.shown.length < runs.length;
    if (!this.shown.length || !(hides || flags.some(Boolean))) return "";
    return ["%dist metrics", ...(hides || !isAll ? this.shown.map((run) => run.word) : []), ...flags].filter(Boolean).join(" ");
  }

  badge(run) {
    const { runs, colours } = this.layout;
    return runs.length > 1 ? make("span", `nbdist-badge nbdist-hue${(run.number - 1) % colours.length}`, run.number) : "";
  }

  drawRuns() {
    const { runs } = this.layout;
    if (JSON.stringify(runs) === this.listed) return;
    this.listed = JSON.stringify(runs);
    const toggle = (run) => {
      const oninput = ({ target }) => (this.hidden[target.checked ? "delete" : "add"](run.name), this.draw());
      const box = Object.assign(make("input", ""), { type: "checkbox", checked: !this.hidden.has(run.name), oninput });
      return make("label", "", box, this.badge(run), run.name);
    };
    this.runs.replaceChildren(...(runs.length > 1 ? runs.map(toggle) : runs.map((run) => run.name).filter((name) => name !== "run-1")));
  }

  arrange() {
    const old = this.panels;
    this.panels = new Map();
    for (const { name, plotted } of this.layout.panels) {
      const parts = old.get(name) ?? { caption: make("div", "nbdist-caption"), plot: make("div", "nbdist-plot"), scores: make("div", "nbdist-scores") };
      parts.element ??= make("div", "nbdist-panel", parts.caption, parts.plot, parts.scores);
      parts.element.classList.toggle("nbdist-bare", !plotted);
      this.panels.set(name, parts);
    }
    for (const [name, { plot }] of old) if (!this.panels.has(name)) Plotly.purge(plot);
    const elements = [...this.panels.values()].map((parts) => parts.element);
    if (elements.length !== this.grid.children.length || elements.some((each, at) => each !== this.grid.children[at])) this.grid.replaceChildren(...elements);
  }

  drawScores({ name, lines }) {
    const { caption, scores } = this.panels.get(name);
    const { runs, colours } = this.layout;
    const [several, compares] = [lines.length > 1, runs.length > 1];
    const of = (line, run) => this.series.get(line.key).get(run.number)?.scores;
    const basis = JSON.stringify([lines, runs, this.shown.map((run) => [run.number, ...lines.map((line) => of(line, run))])]);
    if (basis === scores.basis) return;
    scores.basis = basis;
    const parts = lines.map((line, at) => {
      const stroke = make("span", `nbdist-stroke ${compares ? "" : `nbdist-hue${at % colours.length}`}`, DASHES[at % DASHES.length][1]);
      return make("span", several ? "nbdist-line" : "", ...(several ? [stroke, line.name] : []), compares ? "" : `${several ? ":" : ""} ${summary(of(line, runs[0]))}`);
    });
    caption.replaceChildren(make("b", "", name), ...parts);
    if (!compares) return scores.replaceChildren();
    const cell = (text, step) => Object.assign(make("td", "", text), { title: step === null ? "" : `at step ${whole(step)}` });
    const pair = (line, own) => {
      if (!own || own.lastStep === null) return [cell("", null), cell("", null)];
      const best = !line.better ? range(own) : own.bestStep === null ? "" : number(own.best);
      return [cell(number(own.last) + (own.bad ? " ✕" : ""), own.lastStep), cell(best, own.bestStep)];
    };
    const names = make("tr", "", make("th", ""), ...lines.map((line) => Object.assign(make("th", "", line.name), { colSpan: 2 })));
    const titles = make("tr", "", ...["run", ...lines.flatMap((line) => ["last", BEST[line.better]])].map((word) => make("th", "", word)));
    const rows = this.shown
      .filter((run) => lines.some((line) => of(line, run)))
      .map((run) => make("tr", "", make("td", "", this.badge(run), run.name), ...lines.flatMap((line) => pair(line, of(line, run)))));
    scores.replaceChildren(make("table", "", make("thead", "", ...(several ? [names] : []), titles), make("tbody", "", ...rows)));
  }

  drawPlot(panel, width, seen) {
    const { plot } = this.panels.get(panel.name);
    const { runs, colours, buckets, marks } = this.layout;
    const [byTime, byRank, log, weight] = [this.byTime.checked, this.byRank.checked, this.log.checked, +this.smooth.value];
    const [unit, size] = byTime ? this.layout.unit : ["step", 1];
    const own = this.shown.flatMap((run) => panel.lines.map((line, at) => ({ run, line, at, series: this.series.get(line.key).get(run.number) }))).filter((each) => each.series);
    const shares = byTime || panel.byStep;
    const [x, y] = [0, 1].map((axis) => this.zoom.get(panel.name)?.[axis] ?? (shares ? this.zoom.get("")?.[axis] : null));
    const ends = own.flatMap(({ series }) => series.span(byTime));
    const span = x ?? (ends.length ? [Math.min(...ends), Math.max(...ends)] : [0, 1]);
    const shape = (curve) => {
      if (log && (curve.least ?? curve.mean).some((value) => value <= 0)) seen.add("not positive");
      return { ...curve, x: curve.x.map((each) => each / size) };
    };

    const [bands, lines, signs] = [[], [], []];
    for (const { run, line, at, series } of own) {
      const reduced = series.reduce(span, buckets, byTime, byRank);
      for (const each of reduced.undone) seen.add("undone"), bands.push(curveLine(shape(each.curve(weight)), "undone", GREY, "solid", 0.8));
      signs.push(...reduced.bad.map((each) => ({ ...each, kind: "not finite" })));
      for (const [rank, each] of [...reduced.lines].sort((a, b) => a[0] - b[0])) {
        const name = [runs.length > 1 && run.name, panel.lines.length > 1 && line.name, byRank && `rank ${rank}`].filter(Boolean).join(", ") || "mean";
        const tag = runs.length > 1 ? run.number : byRank ? rank : null;
        const colour = colours[(runs.length > 1 ? run.number - 1 : byRank ? rank : at) % colours.length];
        const curve = shape(byRank && !weight ? each.zigzag() : each.curve(weight));
        if (!byRank) bands.push(band(curve, colour, own.length, log));
        lines.push({ ...curveLine(curve, name, colour, DASHES[at % DASHES.length][0], byRank ? 1.2 : 1.6), meta: tag });
      }
    }
    const numbers = new Set(own.map(({ run }) => run.number));
    for (const [kind, text, step, seconds, run] of shares ? marks : []) if (numbers.has(run)) signs.push({ kind, text, x: byTime ? seconds : step });
    const margin = x ? 0 : Math.max((span[1] - span[0]) * 0.02, byTime ? 1e-6 : 0.5);
    const across = [(span[0] - margin) / size, (span[1] + margin) / size];
    const down = y ?? extent([...bands, ...lines], across, log);
    const traces = [...joined(bands), ...(lines.length > MAX_IN_HOVER ? joined(lines) : lines), badges(lines, across, down)];
    for (const kind of Object.keys(SIGNS)) {
      const some = signs.filter((sign) => sign.kind === kind && span[0] <= sign.x && sign.x <= span[1]);
      if (some.length) traces.push(signTrace(some, kind, size)), seen.add(kind);
    }

    const isNew = !plot.data;
    plot.drawn = { name: panel.name, shares, size, log };
    Plotly.react(plot, traces, layout(plot, width, across, down, unit, log, lines.length), CONFIG);
    if (!isNew) return;
    plot.on("plotly_doubleclick", () => (this.zoom.clear(), this.draw()));
    plot.on("plotly_relayout", (change) => this.zoomed(plot, Object.keys(change).join()));
  }

  zoomed({ drawn: { name, shares, size, log }, layout: { xaxis, yaxis } }, changed) {
    const set = (whose, axis, ends) => this.zoom.set(whose, Object.assign(this.zoom.get(whose) ?? [null, null], { [axis]: ends }));
    if (changed.includes("xaxis.range")) set(name, 0, null), set(shares ? "" : name, 0, xaxis.range.map((end) => end * size));
    if (changed.includes("yaxis.range")) set(name, 1, yaxis.range.map((end) => (log ? 10 ** end : end)));
    if (changed.includes(".range")) this.draw();
  }
}

function summary(scores) {
  if (!scores || scores.lastStep === null) return "undone by a restore";
  const { last, lastStep, best, bestStep, bad } = scores;
  const words = [`${number(last)} at step ${whole(lastStep)}`, bad && `${whole(bad)} not finite`];
  return [...words, bestStep !== null && `best ${number(best)} at step ${whole(bestStep)}`].filter(Boolean).join(", ");
}

/** Make one trace, with gaps, of those that look alike. plotly's time goes by their number. */
function joined(traces) {
  const groups = new Map();
  for (const trace of traces) {
    const look = JSON.stringify([trace.mode, trace.line, trace.fillcolor, trace.hovertemplate]);
    groups.set(look, [...(groups.get(look) ?? []), trace]);
  }
  return [...groups.values()].map((group) => {
    const column = (name) => group[0][name] && [].concat(...group.flatMap((trace) => [trace[name], [null]])).slice(0, -1);
    return { ...group[0], x: column("x"), y: column("y"), hovertext: column("hovertext") };
  });
}

function band({ x, least, most, mean }, colour, curves, log) {
  const wide = Math.ceil((x.length * curves) / MAX_BAND_POINTS);
  const starts = [...x.keys()].filter((i) => i % wide === 0 && (!log || mean[i] > 0));
  const low = starts.map((i) => Math.min(...least.slice(i, i + wide))).map((value, at) => (log && value <= 0 ? mean[starts[at]] : value));
  const high = starts.map((i) => Math.max(...most.slice(i, i + wide)));
  const across = starts.map((i) => x[i]);
  const opacity = Math.round(50 / Math.sqrt(curves)).toString(16).padStart(2, "0");
  // It has an outline, so that a spike of one step shows.
  const style = { mode: "lines", line: { color: `${colour}66`, width: 0.6 }, fill: "toself", fillcolor: colour + opacity, hoverinfo: "skip" };
  return { x: [...across, ...across.toReversed()], y: [...low, ...high.reverse()], ...style };
}

function curveLine({ x, mean, least, most }, name, color, dash, width) {
  const label = inPlot(name);
  return {
    x,
    y: mean,
    name: label,
    mode: x.length < FEW ? "lines+markers" : "lines",
    line: { color, width, dash },
    marker: { size: 2.8 * width },
    hovertext: mean.map((value, i) => `${label}: ${number(value)}${least?.[i] < most?.[i] ? ` (${range({ least: least[i], most: most[i] })})` : ""}`),
    hovertemplate: "%{hovertext}<extra></extra>",
  };
}

/** A number on each line, each at another share of its length, tells them apart without colour. */
function badges(lines, [left, right], [bottom, top]) {
  const placed = lines.flatMap(({ x, y, meta, line }, place) => {
    const seen = [...x.keys()].filter((i) => left <= x[i] && x[i] <= right && bottom <= y[i] && y[i] <= top);
    const at = seen[Math.floor(((place + 1) / (lines.length + 1)) * seen.length)];
    return meta === null || at === undefined ? [] : [[x[at], y[at], String(meta), line.color]];
  });
  const [x, y, text, color] = [0, 1, 2, 3].map((column) => placed.map((row) => row[column]));
  return { x, y, text, name: "badges", mode: "markers+text", marker: { color, size: 15 }, textfont: { color: "#fff", size: 10, weight: "bold" }, hoverinfo: "skip", cliponaxis: false };
}

function signTrace(signs, kind, size) {
  const [, symbol, color] = SIGNS[kind];
  return {
    x: signs.map((sign) => sign.x / size),
    y: signs.map(() => (["snapshot", "restore"].includes(kind) ? 0.25 : 0.72)),
    text: signs.map((sign) => inPlot(sign.text)),
    name: kind,
    yaxis: "y2",
    mode: "markers",
    marker: { symbol, color, size: kind === "snapshot" ? 5 : 9 },
    hovertemplate: `%{text}<extra></extra>`,
  };
}

/** The least and the greatest value in the window, or else of the lines across it, with a margin. */
function extent(traces, [left, right], log) {
  const all = traces.flatMap(({ y }) => y).filter((value) => !log || value > 0);
  const inside = traces.flatMap(({ x, y }) => y.filter((value, i) => left <= x[i] && x[i] <= right && (!log || value > 0)));
  const values = inside.length ? inside : all.length ? all : [1];
  const [low, high] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b))).map((end) => (log ? Math.log10(end) : end));
  const margin = high * 0.05 - low * 0.05 || Math.abs(high) * 0.1 || 1;
  return [low - margin, high + margin].map((end) => (log ? 10 ** end : end));
}

/** Over about one decade plotly would label every digit, on top of each other. */
function logTicks([low, high]) {
  const powers = Array.from({ length: Math.ceil(Math.log10(high) - Math.log10(low)) + 2 }, (_, i) => 10 ** (Math.floor(Math.log10(low)) + i));
  const factors = high > 1000 * low ? [1] : high > 30 * low ? [1, 3] : [1, 2, 5];
  const found = powers.flatMap((power) => factors.map((factor) => factor * power)).filter((value) => low <= value && value <= high);
  return high > 5 * low ? found.filter((_, i) => i % Math.ceil(found.length / 6) === 0) : undefined;
}

function layout(plot, width, across, down, unit, log, lines) {
  const { color, fontFamily } = getComputedStyle(plot);
  const isDark = Number(/\d+/.exec(color)[0]) > 127; // The text is light.
  const axis = { gridcolor: "rgba(128,128,128,0.22)", zeroline: false };
  const scale = log ? { type: "log", range: down.map(Math.log10), tickvals: logTicks(down) } : { type: "linear", range: [...down] };
  const steps = unit === "step" ? { hoverformat: ",.0f", dtick: across[1] - across[0] < 5 ? 1 : undefined } : { hoverformat: ".4~g" };
  return {
    width,
    height: 220,
    font: { color, family: fontFamily, size: 11 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    margin: { l: 56, r: 10, t: 2, b: 36 },
    hovermode: lines > MAX_IN_HOVER ? "closest" : "x unified",
    hoverlabel: { bgcolor: isDark ? "#222" : "#fff", font: { color } },
    showlegend: false,
    xaxis: { ...axis, ...steps, type: "linear", range: across, title: { text: unit, standoff: 4 }, showspikes: false, nticks: Math.ceil(width / 60), tickangle: 0 },
    yaxis: { ...axis, ...scale, domain: [0, 0.86], tickformat: ".4~g", nticks: 5 },
    yaxis2: { domain: [0.86, 1], range: [0, 1], fixedrange: true, visible: false },
  };
}
