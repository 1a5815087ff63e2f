"""How fast a sweep's chart redraws, in JupyterLab: python -m benchmarks.runs"""

import statistics
import tempfile
from pathlib import Path

from playwright.sync_api import expect

from benchmarks.long_runs import spread
from tests.display.lab import Lab

RUNS, POINTS, REPEATS, TARGET_SECONDS = 20, 100_000, 15, 0.1
SWEEP = f"""%%distributed
for run in range({RUNS}):
    nbdist.new_run(f"trial {{run}}")
    for step in range({POINTS}):
        nbdist.log(step, loss=1 / (1 + step * (run + 1) / 9999) + step * 7919 % 1009 / 9999)"""
# Each is timed from the action until the frame that shows it has been painted.
TIMED = """async (chart, turn) => {
    const plot = chart.querySelector(".js-plotly-plot");
    const box = (words) => [...chart.querySelectorAll("label")]
        .find((label) => label.textContent.includes(words)).control;
    await new Promise(requestAnimationFrame);
    await new Promise((go) => setTimeout(go));
    const began = performance.now();
    ACTION;
    await new Promise(requestAnimationFrame);
    await new Promise((go) => setTimeout(go));
    return (performance.now() - began) / 1000;
}"""
ACTIONS = {
    "hiding a run": "box('trial 7').click()",
    "smoothing": "Object.assign(box('smoothing'), {value: turn % 2 * 0.9}).oninput()",
    "zooming": """plot.layout.xaxis.range = [turn, 99000];
        plot.emit("plotly_relayout", {"xaxis.range[0]": turn})""",
    "changing the x axis": "box('by time').click()",
}
# The peer is plotly.js itself, given every point.
KEEP_PLOTLY = """() => window.Function = new Proxy(Function, {construct: (kind, parts) => {
    const made = new kind(...parts);
    if (parts[0] !== "module") return made;
    return (module, ...rest) => (made(module, ...rest), window.itsPlotly = module.exports);
}})"""
PEER = f"""window.x ??= Float64Array.from({{length: {POINTS}}}, (_, i) => i);
    window.lines ??= Array.from({{length: {RUNS}}}, (_, run) => ({{x, mode: "lines",
        y: x.map((i) => 1 / (1 + i * (run + 1) / 9999) + i * 7919 % 1009 / 9999)}}));
    window.peer ??= chart.appendChild(document.createElement("div"));
    await itsPlotly.react(peer, lines, {{height: 220, xaxis: {{range: [turn, 99000]}}}})"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder)) as lab:
        lab.create("sweep.ipynb")
        lab.page.evaluate(KEEP_PLOTLY)
        lab.page.set_default_timeout(300_000)
        lab.run("%load_ext nbdist\n%dist start -n 1 --device cpu")
        chart = lab.run(SWEEP).locator(".nbdist-chart")
        expect(chart.locator(".nbdist-stamp")).to_contain_text("as of")
        expect(chart.locator(".js-plotly-plot")).to_be_visible()
        expect(chart.locator("tbody tr")).to_have_count(RUNS)
        expect(chart).not_to_contain_text("only the extremes")
        chart.scroll_into_view_if_needed()

        def timed(action: str, repeats: int) -> list[float]:
            script = TIMED.replace("ACTION", action)
            return [chart.evaluate(script, turn) for turn in range(repeats + 1)][1:]

        ours = {what: timed(action, REPEATS) for what, action in ACTIONS.items()}
        peer = timed(PEER, 3)
    print(f"{RUNS} runs of {POINTS:,} points. Zooming plotly.js with them all: {spread(peer)}")
    for what, seconds in ours.items():
        median = statistics.median(seconds)
        ratio, verdict = statistics.median(peer) / median, "missed"
        if median <= TARGET_SECONDS:
            verdict = "met"
        print(f"  {what}: {spread(seconds)}, {ratio:.1f}x; 100 ms {verdict}")


if __name__ == "__main__":
    main()
