// A chart's points, and their thinning for a window of steps. No extreme is thinned away.

const POINT_BYTES = 32; // As POINT in protocol/metrics.py.

/** One logged value's points, on all ranks, in the order of their arrival. */
export class Series {
  steps = [];
  values = [];
  ranks = [];
  runs = []; // Each with its number, its first place in the arrays, and its least step.
  bad = 0;
  last = { step: -Infinity, sum: 0, count: 0 };

  add(step, value, rank, run) {
    let current = this.runs.at(-1);
    if (current?.run !== run) {
      this.runs.push((current = { run, start: this.steps.length, least: step }));
      this.last.step = -Infinity;
    }
    current.least = Math.min(current.least, step);
    if (step > this.last.step) this.last = { step, sum: 0, count: 0 };
    if (step === this.last.step) (this.last.sum += value), this.last.count++;
    if (!Number.isFinite(value)) this.bad++;
    this.steps.push(step);
    this.values.push(value);
    this.ranks.push(rank);
  }

  /** Lines by rank, or one under "all". Steps that a later run ran again are under "undone". */
  thin(from, to, count, byRank) {
    const lines = new Map();
    const bad = new Map();
    const scale = count / Math.max(to - from, 1e-9);
    const { steps, values, ranks } = this;
    // A line must enter and leave the window, so the nearest step on each side counts too.
    let before = -Infinity;
    let after = Infinity;
    for (const step of steps) {
      if (step < from && step > before) before = step;
      if (step > to && step < after) after = step;
    }
    let cut = Infinity;
    let end = steps.length;
    for (const { start, least } of this.runs.toReversed()) {
      for (let i = start; i < end; i++) {
        const step = steps[i];
        if (step < before || step > after) continue;
        const bucket = step < from ? 0 : step > to ? count + 2 : 1 + Math.floor((step - from) * scale);
        if (!Number.isFinite(values[i])) {
          if (!bad.has(bucket)) bad.set(bucket, { step, text: `${values[i]} on rank ${ranks[i]}` });
          continue;
        }
        const name = step >= cut ? "undone" : byRank ? ranks[i] : "all";
        let line = lines.get(name);
        if (!line) lines.set(name, (line = new Buckets(count + 3)));
        line.add(bucket, step, values[i]);
      }
      [cut, end] = [Math.min(cut, least), start];
    }
    return { lines, bad: [...bad.values()] };
  }
}

class Buckets {
  constructor(count) {
    for (const name of ["count", "steps", "sum", "least", "most", "leastAt", "mostAt"]) {
      this[name] = new Float64Array(count);
    }
  }

  add(i, step, value) {
    const first = this.count[i]++ === 0;
    this.steps[i] += step;
    this.sum[i] += value;
    if (first || value < this.least[i]) (this.least[i] = value), (this.leastAt[i] = step);
    if (first || value > this.most[i]) (this.most[i] = value), (this.mostAt[i] = step);
  }

  get used() {
    return [...this.count.keys()].filter((i) => this.count[i]);
  }

  band() {
    const used = this.used;
    const each = (of) => used.map(of);
    return {
      x: each((i) => this.steps[i] / this.count[i]),
      mean: each((i) => this.sum[i] / this.count[i]),
      least: each((i) => this.least[i]),
      most: each((i) => this.most[i]),
    };
  }

  /** Each bucket's extremes, at their own steps. */
  zigzag() {
    const points = this.used.flatMap((i) => {
      const both = [[this.leastAt[i], this.least[i]], [this.mostAt[i], this.most[i]]];
      return this.count[i] === 1 ? [both[0]] : both.sort((a, b) => a[0] - b[0]);
    });
    return { x: points.map((point) => point[0]), y: points.map((point) => point[1]) };
  }
}

export class Curves {
  series = new Map(); // By the key's number.
  first = Infinity;
  last = -Infinity;

  /** `bytes` is a DataView. */
  read(bytes) {
    for (let at = 0; at < bytes.byteLength; at += POINT_BYTES) {
      const step = bytes.getUint32(at, true) + bytes.getInt32(at + 4, true) * 2 ** 32;
      const key = bytes.getUint16(at + 28, true);
      let series = this.series.get(key);
      if (!series) this.series.set(key, (series = new Series()));
      series.add(step, bytes.getFloat64(at + 16, true), bytes.getUint16(at + 30, true), bytes.getUint32(at + 24, true));
      this.first = Math.min(this.first, step);
      this.last = Math.max(this.last, step);
    }
  }
}
