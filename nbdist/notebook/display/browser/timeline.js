// The live timeline: zooming, panning and hovering.

import { Lanes, TICKS } from "./lanes.js";
import { describe, describeMark, element } from "./tooltip.js";
import { size } from "./units.js";

const LEGEND = { computing: "computing", waiting: "waiting for peers", moving: "transferring" };
const SHORTEST_SECONDS = 2e-6;

function describeMemory({ rank, lowest, above, between }) {
  const lines = [`${size(above)} above its lowest`];
  if (between) lines.push(`up to ${size(lowest + between)} between two readings`);
  const heading = element("b", "", `${size(lowest + above)} on rank ${rank}`);
  return [heading, ...lines].map((line) => element("div", "", line));
}

export class Timeline {
  #canvas = element("canvas", "");
  #tooltip = element("div", "nbdist-tooltip");
  #memoryKey = element("span", "");
  #lanes;
  #hovered = [];
  #frame = 0;
  #grabbed = null;

  constructor() {
    const button = (label, title, action) =>
      Object.assign(element("button", "", label), { title, onclick: action });
    const keys = Object.entries(LEGEND).map(([kind, name]) =>
      element("span", "", element("i", `nbdist-key-${kind}`), name),
    );
    const tools = element(
      "div",
      "nbdist-tools",
      ...keys,
      this.#memoryKey,
      element("span", "nbdist-hint", "Ctrl+scroll zooms, double-click fits a call"),
      button("+", "Zoom in", () => this.#zoom(0.5)),
      button("−", "Zoom out", () => this.#zoom(2)),
      button("All", "Show the whole cell", () => this.#showRange(0, TICKS)),
    );
    this.element = element("div", "nbdist-live", this.#canvas, tools, this.#tooltip);
    this.#tooltip.popover = "manual"; // The top layer, where the output's edge cannot clip it.
    this.#canvas.setAttribute("role", "img");
    this.#listen(this.#canvas);
    new ResizeObserver(() => this.#redraw()).observe(this.#canvas);
  }

  update(message, buffers) {
    this.#lanes = new Lanes(message, buffers);
    this.#memoryKey.hidden = !message.memory;
    this.#memoryKey.replaceChildren(element("i", "nbdist-key-memory"), message.memory?.legend ?? "");
    this.#canvas.style.height = `${this.#lanes.height}px`;
    this.#redraw();
  }

  refresh() {
    this.#redraw();
  }

  #listen(canvas) {
    const wheel = (event) => {
      if (!event.ctrlKey && !event.metaKey) return; // Plain scrolling is the notebook's.
      event.preventDefault();
      const step = Math.max(-0.5, Math.min(0.5, event.deltaY / 100));
      this.#zoom(Math.exp(step), this.#lanes.time(event.offsetX));
    };
    canvas.addEventListener("wheel", wheel, { passive: false });
    canvas.onpointerdown = (event) => {
      if (event.button) return;
      canvas.setPointerCapture(event.pointerId);
      this.#grabbed = this.#lanes.time(event.offsetX);
    };
    canvas.onlostpointercapture = () => (this.#grabbed = null);
    canvas.onpointerleave = () => this.#hover(null);
    canvas.onpointermove = (event) => {
      const lanes = this.#lanes;
      if (this.#grabbed === null) return this.#hover(lanes.at(event.offsetX, event.offsetY), event);
      const shift = this.#grabbed - lanes.time(event.offsetX);
      this.#showRange(lanes.from + shift, lanes.to + shift);
    };
    canvas.ondblclick = ({ offsetX, offsetY }) => {
      const part = this.#lanes.at(offsetX, offsetY);
      if (!part) return this.#showRange(0, TICKS);
      const members = this.#lanes.members(part);
      const from = Math.min(...members.map(({ lane, i }) => lane.start[i]));
      const to = Math.max(...members.map(({ lane, i }) => lane.end[i]));
      this.#showRange(from - (to - from) / 4, to + (to - from) / 4);
    };
  }

  #zoom(factor, about = (this.#lanes.from + this.#lanes.to) / 2) {
    const { from, to } = this.#lanes;
    this.#showRange(about + (from - about) * factor, about + (to - about) * factor);
  }

  #showRange(from, to) {
    const lanes = this.#lanes;
    const length = Math.min(Math.max(to - from, SHORTEST_SECONDS / lanes.tick, 16), TICKS);
    lanes.from = Math.min(Math.max((from + to - length) / 2, 0), TICKS - length);
    lanes.to = lanes.from + length;
    this.#hover(null);
  }

  #hover(part, pointer) {
    const tooltip = this.#tooltip;
    this.#hovered = part ? this.#lanes.members(part) : [];
    const mark = pointer && this.#lanes.markAt(pointer.offsetX, pointer.offsetY);
    const memory = pointer && this.#lanes.memoryAt(pointer.offsetX, pointer.offsetY);
    const lines = part ? describe(this.#lanes, part, this.#hovered) : mark ? describeMark(mark) : memory && describeMemory(memory);
    tooltip.togglePopover(Boolean(lines));
    if (lines) {
      tooltip.replaceChildren(...lines);
      const [x, y] = [pointer.clientX + 14, pointer.clientY + 18];
      const fits = y + tooltip.offsetHeight < innerHeight;
      tooltip.style.left = `${Math.max(0, Math.min(x, innerWidth - tooltip.offsetWidth - 8))}px`;
      tooltip.style.top = `${fits ? y : y - tooltip.offsetHeight - 32}px`;
    }
    this.#redraw();
  }

  #redraw() {
    this.#frame ||= requestAnimationFrame(() => {
      this.#frame = 0;
      const [canvas, lanes] = [this.#canvas, this.#lanes];
      if (!canvas.clientWidth) return;
      lanes.width = canvas.clientWidth;
      canvas.width = lanes.width * devicePixelRatio;
      canvas.height = lanes.height * devicePixelRatio;
      const context = canvas.getContext("2d");
      context.scale(devicePixelRatio, devicePixelRatio);
      const { color, fontFamily } = getComputedStyle(canvas);
      lanes.draw(context, color, fontFamily);
      lanes.outline(this.#hovered);
      const [from, to] = [lanes.from, lanes.to].map((time) => (time * lanes.tick).toFixed(6));
      canvas.setAttribute("aria-label", `A lane for each rank, from ${from} to ${to} seconds`);
    });
  }
}
