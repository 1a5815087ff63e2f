// A chart's points, and their reduction to a window. No extreme is thinned away.
// The saved picture does the same in chart/curves.py, and a test compares their numbers.

const POINT_BYTES = 32; // As POINT in protocol/metrics.py.

/** One stretch's points of one name. Their steps and their times only rise. */
class Column {
  length = 0;
  steps = new Float64Array(16);
  times = new Float64Array(16);
  values = new Float64Array(16);

  add(step, time, value) {
    if (this.length === this.steps.length) {
      for (const name of ["steps", "times", "values"]) {
        const old = this[name];
        (this[name] = new Float64Array(2 * old.length)).set(old);
      }
    }
    this.steps[this.length] = step;
    this.times[this.length] = time;
    this.values[this.length++] = value;
  }
}

export class Points {
  columns = new Map(); // By key, and then by stretch.

  /** `bytes` is a DataView. */
  read(bytes) {
    for (let at = 0; at < bytes.byteLength; at += POINT_BYTES) {
      const [stretch, key] = [bytes.getUint32(at + 24, true), bytes.getUint16(at + 28, true)];
      let own = this.columns.get(key);
      if (!own) this.columns.set(key, (own = new Map()));
      let column = own.get(stretch);
      if (!column) own.set(stretch, (column = new Column()));
      const step = bytes.getUint32(at, true) + bytes.getInt32(at + 4, true) * 2 ** 32;
      column.add(step, bytes.getFloat64(at + 8, true), bytes.getFloat64(at + 16, true));
    }
  }

  /** One name's series, by run. Those among `old` that have not changed keep their results. */
  series(line, tracks, old) {
    const parts = new Map();
    for (const [stretch, column] of this.columns.get(line.key) ?? []) {
      const track = tracks[stretch];
      if (!track) continue;
      if (!parts.has(track.run)) parts.set(track.run, []);
      parts.get(track.run).push({ ...track, column, standing: count(column.times, column.length, (time) => time <= track.until) });
    }
    const found = new Map();
    for (const [run, own] of parts) {
      const [now, before] = [new Series(own, line.better), old?.get(run)];
      found.set(run, before?.basis === now.basis ? before : now);
    }
    return found;
  }
}

/** How many of the first `length` numbers pass a test that only an early part of them passes. */
function count(numbers, length, passes) {
  let low = 0;
  while (low < length) {
    const middle = (low + length) >> 1;
    if (passes(numbers[middle])) low = middle + 1;
    else length = middle;
  }
  return low;
}

/** One run's points of one name. */
class Series {
  constructor(parts, better) {
    Object.assign(this, { parts, better });
    this.basis = JSON.stringify(parts.map(({ column, standing, origin }) => [column.length, standing, origin]));
  }

  span(byTime) {
    const ends = this.parts.flatMap(({ column: { times, steps, length }, origin }) =>
      byTime ? [times[0] - origin, times[length - 1] - origin] : [steps[0], steps[length - 1]],
    );
    return [ends.reduce((a, b) => Math.min(a, b)), ends.reduce((a, b) => Math.max(a, b))];
  }

  /** The last and the best of the ranks' means at a step, and the range of the values. */
  get scores() {
    if (this.known) return this.known;
    const eras = new Map();
    for (const part of this.parts) eras.set(part.era, [...(eras.get(part.era) ?? []), part]);
    const { better } = this;
    let [last, lastStep, best, bestStep, least, most, bad] = [NaN, null, NaN, null, Infinity, -Infinity, 0];
    for (const [, parts] of [...eras].sort((a, b) => a[0] - b[0])) {
      const next = new Uint32Array(parts.length);
      for (;;) {
        let step = Infinity;
        for (let p = 0; p < parts.length; p++) if (next[p] < parts[p].standing) step = Math.min(step, parts[p].column.steps[next[p]]);
        if (step === Infinity) break;
        let sum = 0;
        let size = 0;
        for (let p = 0; p < parts.length; p++) {
          const { steps, values } = parts[p].column;
          for (; next[p] < parts[p].standing && steps[next[p]] === step; size++) {
            const value = values[next[p]++];
            sum += value;
            if (!Number.isFinite(value)) bad++;
            else (least = Math.min(least, value)), (most = Math.max(most, value));
          }
        }
        (last = sum / size), (lastStep = step);
        if (better && Number.isFinite(last) && !(last * better <= best * better)) (best = last), (bestStep = step);
      }
    }
    return (this.known = { last, lastStep, best, bestStep, least, most, bad });
  }

  /** Its buckets in a window: by rank or under "all", those of each undone era, and bad values. */
  reduce([from, to], size, byTime, byRank) {
    const wanted = String([from, to, byTime, byRank]);
    if (this.reduced?.wanted === wanted) return this.reduced;
    const [lines, undone, bad] = [new Map(), new Map(), new Map()];
    for (const { column, origin, standing, rank, era } of this.parts) {
      const [xs, shift] = byTime ? [column.times, origin] : [column.steps, 0];
      for (const [start, end, group, name] of [[0, standing, lines, byRank ? rank : "all"], [standing, column.length, undone, era]]) {
        if (start === end) continue;
        if (!group.has(name)) group.set(name, new Buckets(from, to, size));
        // A line must enter and leave the window, so the nearest point on each side counts too.
        const first = Math.max(start, count(xs, end, (x) => x - shift < from) - 1);
        const last = Math.min(end, Math.max(start, count(xs, end, (x) => x - shift <= to)) + 1);
        const note = (bucket, x, value) => bad.has(bucket) || bad.set(bucket, { x, text: `${value} on rank ${rank}` });
        group.get(name).add(xs, shift, column.values, first, last, note);
      }
    }
    return (this.reduced = { wanted, lines, undone: [...undone.values()], bad: [...bad.values()] });
  }
}

/** The first and the last hold the nearest points outside the window. */
class Buckets {
  constructor(from, to, size) {
    Object.assign(this, { from, to, size });
    for (const name of ["count", "xs", "sum", "least", "most", "leastAt", "mostAt"]) this[name] = new Float64Array(size + 2);
  }

  add(xs, shift, values, start, end, noteBad) {
    const { from, to, size } = this;
    const scale = size / (to - from || 1);
    const place = (x) => (x < from ? 0 : x > to ? size + 1 : 1 + Math.min(size - 1, Math.floor((x - from) * scale)));
    for (let at = start, stop; at < end; at = stop) {
      const i = place(xs[at] - shift);
      stop = Math.max(at + 1, count(xs, end, (x) => place(x - shift) <= i));
      if ((i === 0 || i > size) && this.count[i]) {
        const nearer = (this.leastAt[i] - (xs[at] - shift)) * (i ? 1 : -1);
        if (nearer < 0) continue;
        if (nearer > 0) this.count[i] = this.xs[i] = this.sum[i] = 0;
      }
      const bad = this.fill(i, xs, shift, values, at, stop);
      if (bad >= 0) noteBad(i, xs[bad] - shift, values[bad]);
    }
  }

  /** Add points to one bucket, and give the place of one that is not finite, or -1. */
  fill(i, xs, shift, values, start, end) {
    let size = 0, total = 0, sum = 0, least = Infinity, most = -Infinity, low = start, high = start, bad = -1;
    for (let at = end - 1; at >= start; at--) {
      const value = values[at];
      if (value - value !== 0) {
        bad = at;
        continue;
      }
      size++, (total += xs[at] - shift), (sum += value);
      if (value <= least) (least = value), (low = at);
      if (value >= most) (most = value), (high = at);
    }
    if (!this.count[i] || least < this.least[i]) (this.least[i] = least), (this.leastAt[i] = xs[low] - shift);
    if (!this.count[i] || most > this.most[i]) (this.most[i] = most), (this.mostAt[i] = xs[high] - shift);
    (this.count[i] += size), (this.xs[i] += total), (this.sum[i] += sum);
    return bad;
  }

  get used() {
    return [...this.count.keys()].filter((i) => this.count[i]);
  }

  /** With a `weight`, the means are a moving average, which its start does not bias. */
  curve(weight) {
    const used = this.used;
    let [total, count] = [0, 0];
    const smoothed = (mean) => (weight ? (total = total * weight + mean) / (count = count * weight + 1) : mean);
    return {
      x: used.map((i) => this.xs[i] / this.count[i]),
      mean: used.map((i) => smoothed(this.sum[i] / this.count[i])),
      least: used.map((i) => this.least[i]),
      most: used.map((i) => this.most[i]),
    };
  }

  /** Each bucket's extremes, at their own places. */
  zigzag() {
    const points = this.used.flatMap((i) => {
      const both = [[this.leastAt[i], this.least[i]], [this.mostAt[i], this.most[i]]];
      return this.count[i] === 1 ? [both[0]] : both.sort((a, b) => a[0] - b[0]);
    });
    return { x: points.map((point) => point[0]), mean: points.map((point) => point[1]) };
  }
}
