// Times and sizes, in the units that the kernel's messages use.

const short = (number) => Number(number.toPrecision(3));

export function duration(seconds) {
  if (seconds >= 1) return `${short(seconds)} s`;
  return seconds >= 1e-3 ? `${short(seconds * 1e3)} ms` : `${short(seconds * 1e6)} µs`;
}

export function size(bytes) {
  for (const unit of ["B", "KiB", "MiB", "GiB"]) {
    if (bytes < 1000) return `${short(bytes)} ${unit}`;
    bytes /= 1024;
  }
  return `${short(bytes)} TiB`;
}

/** Round times between `from` and `to`, about `count` of them, each with its label. */
export function marks(from, to, count) {
  const rough = (to - from) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const [unit, scale] = to >= 1 ? ["s", 1] : to >= 1e-3 ? ["ms", 1e3] : ["µs", 1e6];
  const digits = Math.max(0, -Math.floor(Math.log10(step * scale) + 1e-9));
  const found = [];
  for (let index = Math.ceil(from / step); index * step <= to; index++) {
    found.push([index * step, `${(index * step * scale).toFixed(digits)} ${unit}`]);
  }
  return found;
}
