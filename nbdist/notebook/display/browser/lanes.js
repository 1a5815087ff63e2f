// A timeline's data, as timeline.py lays it out, and how it is drawn. Times are ticks.
// Every pass is a plain scan of typed arrays, which takes milliseconds for a million parts.

import { marks, size } from "./units.js";

export const TICKS = 2 ** 32 - 1;
const COLUMNS = ["start", "end", "ready", "stood", "resumed", "call", "kind"];
const MARK_COLUMNS = ["start", "end", "depth", "name"];
const MEMORY_COLUMNS = ["time", "held", "most"];
const LEFT = 58, RIGHT = 86, NARROW_RIGHT = 70, NARROW = 480, AXIS = 22, MARK = 15, MEMORY = 26;
const PIXELS_PER_CALL = 5; // With less room, each column of pixels shows shares of time.
const COMPUTING = "rgba(128, 128, 128, 0.25)", TRANSFERRING = "#3d8bd9", HELD = "#9a6fd0";

function hatching(context) {
  const tile = Object.assign(document.createElement("canvas"), { width: 8, height: 8 });
  const pen = tile.getContext("2d");
  pen.fillStyle = "#f6d9a6";
  pen.fillRect(0, 0, 8, 8);
  Object.assign(pen, { strokeStyle: "#d98a0b", lineWidth: 2 });
  pen.stroke(new Path2D("M-2 10 10 -2M-2 2 2 -2M6 10 10 6"));
  return context.createPattern(tile, "repeat");
}

function columnsOf({ buffer, byteOffset, byteLength }, names) {
  const words = new Uint32Array(buffer.slice(byteOffset, byteOffset + byteLength));
  const count = words.length / names.length;
  const columns = names.map((name, c) => [name, words.subarray(c * count, (c + 1) * count)]);
  return { count, ...Object.fromEntries(columns) };
}

const moving = (lane, i) => Math.min(Math.max(lane.ready[i], lane.stood[i]), lane.resumed[i]);

export class Lanes {
  from = 0;
  to = TICKS;
  width = 0;

  constructor({ seconds, lanes, kinds, names, memory }, buffers) {
    Object.assign(this, { kinds, names, memory });
    this.tick = seconds / TICKS;
    this.pitch = Math.max(12, Math.min(34, Math.floor(460 / lanes.length)));
    this.bar = this.pitch < 13 ? this.pitch - 1 : Math.round(this.pitch * 0.7);
    this.height = AXIS;
    this.lanes = lanes.map((lane, row) => {
      const top = this.height + MARK * lane.rows;
      const samples = columnsOf(buffers[2 * lanes.length + row], MEMORY_COLUMNS);
      const floor = top + this.bar + 6 + MEMORY; // Of its memory.
      this.height = samples.count ? floor + 8 : top + this.pitch;
      const marks = columnsOf(buffers[lanes.length + row], MARK_COLUMNS);
      return { ...lane, top, floor, marks, samples, ...columnsOf(buffers[row], COLUMNS) };
    });
  }

  get span() {
    return Math.max(1, this.width - LEFT - (this.width < NARROW ? NARROW_RIGHT : RIGHT));
  }

  x(time) {
    return LEFT + ((time - this.from) / (this.to - this.from)) * this.span;
  }

  time(x) {
    return this.from + ((x - LEFT) / this.span) * (this.to - this.from);
  }

  /** The part under a point, or within a few pixels of it. */
  at(x, y) {
    const lane = this.lanes.find(({ top }) => top <= y && y < top + Math.min(this.pitch, this.bar + 6));
    if (!lane || x < LEFT - 4 || x > LEFT + this.span + 4) return null;
    const time = this.time(x);
    let best = null;
    let nearest = this.time(x + 5) - time;
    for (let i = 0; i < lane.count; i++) {
      // Where a rank stood still for one call while another was under way, the first wins.
      const stands = lane.stood[i] <= time && time < lane.resumed[i];
      const distance = stands ? -1 : Math.max(lane.start[i] - time, time - lane.end[i], 0);
      if (distance < nearest) [best, nearest] = [i, distance];
    }
    return best === null ? null : { lane, i: best };
  }

  /** The phase or range under a point. */
  markAt(x, y) {
    const lane = this.lanes.find(({ top, rows }) => top - MARK * rows <= y && y < top);
    if (!lane || x < LEFT || x > LEFT + this.span) return null;
    const { marks } = lane;
    const [time, depth] = [this.time(x), lane.rows - Math.ceil((lane.top - y) / MARK)];
    const i = marks.start.findIndex((start, i) => marks.depth[i] === depth && start <= time && time <= marks.end[i]);
    if (i < 0) return null;
    return { ...this.names[marks.name[i]], rank: lane.rank, seconds: (marks.end[i] - marks.start[i]) * this.tick };
  }

  /** The memory under a point, in bytes: at the nearest reading, and the most around the point. */
  memoryAt(x, y) {
    const lane = this.lanes.find(({ samples, floor }) => samples.count && floor - MEMORY <= y && y <= floor + 2);
    if (!lane || x < LEFT || x > LEFT + this.span) return null;
    const [{ time, held, most }, moment] = [lane.samples, this.time(x)];
    const next = time.findIndex((each) => each >= moment);
    if (next < 1) return null;
    const nearest = moment - time[next - 1] < time[next] - moment ? next - 1 : next;
    const between = most[next] > Math.max(held[next - 1], held[next]) ? most[next] * 1024 : 0;
    return { rank: lane.rank, lowest: lane.lowest, above: held[nearest] * 1024, between };
  }

  /** Every rank's part in the same call. */
  members({ lane, i }) {
    const call = lane.call[i];
    return this.lanes.map((lane) => ({ lane, i: lane.call.indexOf(call) })).filter(({ i }) => i >= 0);
  }

  draw(context, ink, font) {
    Object.assign(this, { context, ink, waiting: this.waiting ?? hatching(context) });
    Object.assign(context, { font: `${this.pitch < 13 ? 11 : 12}px ${font}`, textBaseline: "middle" });
    context.clearRect(0, 0, this.width, this.height);
    this.#labels();
    context.save();
    context.beginPath();
    context.rect(LEFT - 4, 0, this.span + 8, this.height);
    context.clip();
    const calls = new Map();
    let crowded = false;
    for (const lane of this.lanes) {
      this.#box(COMPUTING, lane.from, lane.to, lane.top, this.bar);
      this.#marks(lane);
      this.#memory(lane);
      const visible = this.#visible(lane);
      crowded ||= !visible;
      if (!visible) this.#shares(lane);
      for (const i of visible ?? []) {
        this.#part(lane, i);
        if (!calls.has(lane.call[i])) calls.set(lane.call[i], []);
        calls.get(lane.call[i]).push({ lane, i });
      }
    }
    if (!crowded) for (const parts of calls.values()) this.#join(parts, calls.size < 60);
    context.restore();
  }

  outline(parts) {
    Object.assign(this.context, { strokeStyle: this.ink, lineWidth: 1.5 });
    for (const { lane, i } of parts) {
      const [left, right] = [lane.start[i], lane.end[i]].map((time) => this.#clamped(time));
      this.context.strokeRect(left - 1, lane.top - 1, right - left + 3, this.bar + 2);
    }
  }

  #clamped(time) {
    return Math.min(Math.max(this.x(time), LEFT), LEFT + this.span);
  }

  #labels() {
    const { context, tick } = this;
    Object.assign(context, { fillStyle: this.ink, textAlign: "center" });
    for (const [seconds, label] of marks(this.from * tick, this.to * tick, Math.max(3, this.span / 110))) {
      const x = Math.round(this.x(seconds / tick));
      context.globalAlpha = 0.7;
      context.fillText(label, x, 9);
      context.globalAlpha = 0.12;
      context.fillRect(x, 17, 1, this.height);
    }
    context.globalAlpha = 1;
    for (const lane of this.lanes) {
      const y = lane.top + this.bar / 2 + 1;
      context.textAlign = "left";
      context.fillText(`rank ${lane.rank}`, 4, y);
      context.textAlign = "right";
      context.fillText(`${Math.round(lane.waiting * 100)}% ${this.width < NARROW ? "wait" : "waiting"}`, this.width - 4, y);
      if (!lane.samples.count) continue;
      context.globalAlpha = 0.75;
      context.fillText(`+${size(lane.rise)}`, this.width - 4, lane.floor - MEMORY / 2);
      context.textAlign = "left";
      context.fillText("memory", 4, lane.floor - MEMORY / 2);
      context.globalAlpha = 1;
    }
  }

  /** The parts in view, or null if there are too many to draw one by one. */
  #visible(lane) {
    const { from, to } = this;
    const most = this.span / PIXELS_PER_CALL;
    const found = [];
    for (let i = 0; i < lane.count; i++) {
      const shows = lane.start[i] <= to && Math.max(lane.end[i], lane.resumed[i]) >= from;
      if (shows && found.push(i) > most) return null;
    }
    return found;
  }

  #box(style, from, to, top, height, least = 0) {
    if (to <= from || to < this.from || from > this.to) return 0;
    const left = this.#clamped(from);
    const width = Math.max(this.#clamped(to) - left, least);
    this.context.fillStyle = style;
    this.context.fillRect(left, top, width, height);
    return width;
  }

  /** Each says its name, or its first letter. Of those within one pixel, the first is drawn. */
  #marks({ marks, rows, top }) {
    const { context } = this;
    const drawnTo = Array(rows).fill(0);
    Object.assign(context, { strokeStyle: "#666", lineWidth: 0.5, textAlign: "center" });
    for (let i = 0; i < marks.count && marks.start[i] <= this.to; i++) {
      const depth = marks.depth[i];
      if (depth >= rows || marks.end[i] < this.from) continue;
      const [left, right] = [this.#clamped(marks.start[i]), this.#clamped(marks.end[i])];
      if (right < drawnTo[depth] + 1) continue;
      drawnTo[depth] = right;
      const [{ name, own }, y] = [this.names[marks.name[i]], top - MARK * (rows - depth)];
      context.fillStyle = own ? "#e6dcf5" : "#cfe6d4";
      context.fillRect(left, y, Math.max(right - left, 1), MARK - 1);
      if (right - left > 3) context.strokeRect(left, y, right - left, MARK - 1);
      if (right - left < 9) continue;
      const fits = context.measureText(name).width + 4 < right - left;
      context.fillStyle = "#111";
      context.fillText(fits ? name : ([...name][0] ?? "").toUpperCase(), (left + right) / 2, y + MARK / 2);
    }
  }

  /** An area through the readings. Dots show how high it went between two, or within a pixel. */
  #memory({ samples: { count, time, held, most }, floor }) {
    if (!count) return;
    const { context } = this;
    const y = (level) => floor - (MEMORY * level * 1024) / this.memory.scale;
    const [area, peaks] = [new Path2D(), new Path2D()];
    let first = 0;
    while (first + 1 < count && time[first + 1] < this.from) first++;
    let [before, x, highest] = [first, this.x(time[first]), 0];
    area.moveTo(x, floor);
    area.lineTo(x, y(held[first]));
    for (let i = first + 1; i < count && time[before] <= this.to; i++) {
      highest = Math.max(highest, most[i]);
      const next = this.x(time[i]);
      if (i + 1 < count && this.x(time[i + 1]) - x < 0.5) continue;
      area.lineTo(next, y(held[i]));
      if (y(highest) < y(Math.max(held[before], held[i])) - 1) {
        const [left, right] = [x, next].map((edge) => Math.min(Math.max(edge, 0), this.width));
        peaks.moveTo(left, y(held[before]));
        peaks.lineTo(left, y(highest));
        peaks.lineTo(right, y(highest));
        peaks.lineTo(right, y(held[i]));
      }
      [before, x, highest] = [i, next, 0];
    }
    area.lineTo(x, floor);
    area.closePath();
    context.save();
    context.beginPath();
    context.rect(LEFT, 0, this.span, this.height);
    context.clip();
    Object.assign(context, { strokeStyle: HELD, fillStyle: `${HELD}8c`, lineWidth: 1 });
    context.fill(area);
    context.stroke(area);
    context.setLineDash([2, 2]);
    context.stroke(peaks);
    context.restore();
  }

  #part(lane, i) {
    const { context, bar } = this;
    const began = moving(lane, i);
    if (lane.stood[i] > lane.start[i] || lane.resumed[i] === lane.stood[i]) {
      const top = lane.top + Math.min(bar + 1, this.pitch - 3); // Under way in the background.
      this.#box(TRANSFERRING, lane.start[i], lane.end[i], top, Math.max(2, bar / 8), 2);
    }
    this.#box(this.waiting, lane.stood[i], began, lane.top, bar);
    const width = this.#box(TRANSFERRING, began, lane.resumed[i], lane.top, bar, 2);
    const { name } = this.kinds[lane.kind[i]];
    if (bar >= 14 && width > 30 && width > context.measureText(name).width + 14) {
      Object.assign(context, { fillStyle: "white", textAlign: "left" });
      context.fillText(name, this.#clamped(began) + 8, lane.top + bar / 2 + 1);
    }
  }

  /** A line through the members at the moment when the call could begin. */
  #join(parts, withDots) {
    const { context } = this;
    if (parts.length < 2 || this.kinds[parts[0].lane.kind[parts[0].i]].failure) return;
    const points = parts.map(({ lane, i }) => [this.x(lane.ready[i]), lane.top + this.bar / 2]);
    Object.assign(context, { strokeStyle: this.ink, fillStyle: this.ink, lineWidth: 1 });
    context.globalAlpha = withDots ? 0.8 : 0.35;
    context.beginPath();
    for (const point of points) context.lineTo(...point);
    context.stroke();
    const sender = parts.findIndex(({ lane, i }) => this.kinds[lane.kind[i]].sends);
    points.forEach(([x, y], index) => {
      if (!withDots || this.pitch < 13) return;
      const back = sender < index ? -7 : 7;
      const arrow = `M${x} ${y}l-4 ${back}h8z`;
      const dot = `M${x - 2.5} ${y}a2.5 2.5 0 1 0 5 0a2.5 2.5 0 1 0 -5 0`;
      context.fill(new Path2D(sender >= 0 && sender !== index ? arrow : dot));
    });
    context.globalAlpha = 1;
  }

  #shares(lane) {
    const { context, from, bar } = this;
    const columns = Math.ceil(this.span);
    const scale = this.span / (this.to - from);
    const [blocked, transferring] = [new Float32Array(columns), new Float32Array(columns)];
    const add = (shares, start, end) => {
      const left = Math.max((start - from) * scale, 0);
      const right = Math.min((end - from) * scale, columns);
      for (let column = Math.floor(left); column < right; column++) {
        shares[column] += Math.min(right, column + 1) - Math.max(left, column);
      }
    };
    for (let i = 0; i < lane.count; i++) {
      add(blocked, lane.stood[i], lane.resumed[i]);
      add(transferring, moving(lane, i), lane.resumed[i]);
    }
    for (const [style, shares] of [[this.waiting, blocked], [TRANSFERRING, transferring]]) {
      context.fillStyle = style;
      context.beginPath();
      shares.forEach((share, x) => share && context.rect(LEFT + x, lane.top + bar, 1, -share * bar));
      context.fill();
    }
  }
}
