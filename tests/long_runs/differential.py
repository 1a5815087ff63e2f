"""Programs that lose ranks, against the same undisturbed: `python -m tests.long_runs.differential`.

Each must end with the oracle's bits, do nothing twice that it did before its snapshot, count its
repeated steps truly and find that they match. Any other message is a failure too. It uses only
the public API, so it also runs on an nbdist that needs `--named` snapshots.
"""

import argparse
import contextlib
import io
import itertools
import random
import re
import shutil
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from pathlib import Path

import psutil
from IPython import InteractiveShell
from IPython.core.error import UsageError

import nbdist
from tests.long_runs import programs

SECONDS = 90  # For one job.
BATCH = 100  # Programs on one cluster. Those with no set-up cell go first, while it has none.
DEATHS = {
    "when": ("at an event", "at any time"),
    "who": ((1,), (0,), (1,), (0,), (0, 1)),
    "also": (None, None, "in a snapshot", "in the resume", "soon after", "in the repeats"),
    "every": (0.01, 0.01, 0.03, None),
}
# A set-up cell takes the place of one most of whose variables it binds.
SAME_CELL = " = ".join(f"unused{n}" for n in range(150)) + " = None"
FORGET = """%reset -f
import importlib, re, sys
for name in [name for name in sys.modules if re.fullmatch(r"run\\d+_code", name)]:
    del sys.modules[name]
importlib.invalidate_caches()
%reset -f"""
EXPECTED = re.compile(
    r"[Rr]anks? [\d, -]+ w\w+ killed by SIGKILL.* Restart \d+ of \d+(:| was cut short\.)"
    r"|Replayed set-up cells? .*|Restored .* from the snapshot of .*"
    r"|The cell (goes on after step \d+|begins again|runs again), and repeats \d+ steps?\."
    r"|The (\d+ )?repeated steps? matched \w+ first run: .* bit for bit\..*"
    r"|.*set_vital.*"  # torchdata's own warning, in each new process.
    r"|.*(it/s|s/it|\?it).*|rank \d at .*|(\[[\d,-]+\])?\s*"  # Progress bars.
    # What is shown in passing, while a survivor runs on or a slow step of the restart takes place.
    r"|RankDiedError: .* by SIGKILL\.|SIGKILL often .*|ranks? [\d-]+  .*|The cell goes on while .*"
    r"|.*…"
)
_runs = itertools.count()


class Failure(AssertionError):
    def __init__(self, kind, text):
        super().__init__(f"{kind}: {text}")
        self.kind = kind


class Magics:
    """A cluster, for an nbdist in which only the magics can take snapshots or restart a cell."""

    def __init__(self, cluster):
        self.pull, self.status, self.restart = cluster.pull, cluster.status, cluster.restart
        self._shell = InteractiveShell.instance()
        self._shell.extension_manager.load_extension("nbdist")

    def run(self, code, timeout=SECONDS, setup=False, restarts=0):
        flags = f"--timeout {timeout} {'--setup' if setup else f'--restarts {restarts}'}"
        self._shell.run_cell_magic("distributed", flags, code)

    def snapshot(self, *names, every=None, off=False):
        words = [*names, "--off" * off, f"--every {every}" * bool(every)]
        self._shell.run_line_magic("dist", f"snapshot {' '.join(words)}")


def choose(seed, named=False):
    dice = random.Random(f"deaths {seed}")
    choices = programs.choose(seed) | {name: dice.choice(each) for name, each in DEATHS.items()}
    return choices | {"built in": "set-up"} if named else choices


def play(cluster, root, seed, choices, named=False):
    """Run one program twice, and raise a Failure if its deaths have changed anything."""
    program, folder = prepare(cluster, root, choices, oracle=True)
    try:
        cluster.run(program.job, timeout=SECONDS)
    except nbdist.DistributedError as error:
        raise Failure("no oracle", error) from None
    oracle, expected = result(cluster), [event for _, event in events(folder, 0)]

    program, folder = prepare(cluster, root, choices, oracle=False)
    told = io.StringIO()
    try:
        if named or choices["every"]:
            cluster.snapshot(*program.names if named else (), every=choices["every"])
        with (
            deaths(cluster, folder, random.Random(seed), choices, len(expected)),
            contextlib.redirect_stderr(told),
            contextlib.redirect_stdout(told),
            # Some programs unfreeze a layer under DDP, whose replicas then do differ.
            warnings.catch_warnings(action="ignore", category=nbdist.TrainingWarning),
        ):
            cluster.run(program.job, timeout=SECONDS, restarts=6)
        ends = result(cluster)
    except (nbdist.DistributedError, ValueError, TimeoutError, UsageError) as error:
        raise Failure("an error", f"{error}\n{told.getvalue()}") from None
    try:
        pairs = zip(ends, oracle, strict=True)
        if parts := {name for own, right in pairs for name in right if own[name] != right[name]}:
            raise Failure("other bits", sorted(map(str, parts)))
        pids = [str(each.pid) for each in cluster.status()]
        resumed_at = check_events(folder, expected, told.getvalue(), pids)
        for line in re.split(r"[\r\n]+", told.getvalue()):
            if not EXPECTED.fullmatch(line.strip()):
                raise Failure("a warning", line)
    except Failure as failure:
        failure.add_note(told.getvalue())
        raise
    return "from mid-run" if resumed_at > 1 else "from the start"


def prepare(cluster, root, choices, oracle):
    """Run all but the job, on ranks with no variables. The oracle has no set-up cell."""
    name = f"run{next(_runs)}"
    (folder := root / name).mkdir()
    program = programs.write(choices, f"{name}_code")
    (root / f"{name}_code.py").write_text(program.module)
    cluster.snapshot(off=True)
    cluster.run(FORGET)
    settings = f"FOLDER, PAUSE = {str(folder)!r}, {0 if oracle else 0.002}"
    is_set_up = bool(program.set_up) and not oracle
    cluster.run(f"{SAME_CELL * is_set_up}\n{settings}\n{program.set_up}\npass", setup=is_set_up)
    cluster.run(f"{program.plain}\npass")
    return program, folder


def result(cluster):
    cluster.run("import witness; ends = witness.bits(result, device)")
    return cluster.pull("ends")


def events(folder, rank):
    """Give what a rank has done, each after the process that did it."""
    file = folder / f"event-{rank}"
    return [line.split(" ", 1) for line in file.read_text().splitlines()] if file.exists() else []


@contextlib.contextmanager
def deaths(cluster, folder, dice, choices, total):
    """Have ranks die during the block: by fuses that they light themselves, and from outside."""
    at, other, also = dice.randint(1, total), dice.randrange(2), choices["also"]
    fuses = [f"event-{rank}-{at}" for rank in choices["who"] if choices["when"] == "at an event"]
    fuses += {
        "in a snapshot": [f"snapshot-{other}-{dice.randint(1, 4)}"],
        "in the resume": [f"resume-{other}-1"],
        "in the repeats": [f"event-{choices['who'][0]}-{at + dice.randint(1, 3)}"],
    }.get(also, [])
    for name in ("danger", *(f"fuse-{fuse}" for fuse in fuses)):
        (folder / name).touch()
    delays, over = (dice.random() * 0.03, dice.random() * 0.8), threading.Event()

    def kill(ranks):
        pids = [
            each.pid for each in cluster.status() if each.rank in ranks and each.state != "dead"
        ]
        for pid in filter(None, pids):
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(pid).kill()

    def stalk():
        while len(events(folder, choices["who"][0])) < at and not over.wait(0.002):
            continue
        if choices["when"] == "at any time" and not over.wait(delays[0]):
            kill(choices["who"])
        if also == "soon after" and not over.wait(delays[1]):
            kill([other])
        (folder / "danger").unlink()

    (stalker := threading.Thread(target=stalk)).start()
    try:
        yield
    finally:
        over.set()
        stalker.join()
        for fuse in folder.glob("fuse-*"):
            fuse.unlink()


def check_events(folder, expected, told, pids):
    """Check what was done twice against what was said of it. Give the last resume's step."""
    counts = [int(count) for count in re.findall(r"repeats (\d+) step", told)]
    if not counts:
        raise Failure("no restart", "nothing was said of one")
    order = {event: at for at, event in enumerate(expected)}
    everyones = [events(folder, rank) for rank in (0, 1)]
    for rank, own in enumerate(everyones):
        places = [-1, *(order.get(event, len(order) + 1) for _, event in own), len(order)]
        jumps = [later - place for place, later in itertools.pairwise(places) if later != place + 1]
        if len(jumps) > len(counts) or any(jump > 1 for jump in jumps):
            raise Failure("side effects", f"rank {rank} did {[event for _, event in own]}")
    # The last resume is where the youngest process began. It may have had nothing left to do.
    last = min(sum(pid == now for pid, _ in own) for own, now in zip(everyones, pids, strict=True))
    resumed_at = sum(event.startswith("begin") for event in expected[: len(expected) - last])
    earlier = [event for own in everyones for _, event in own[: len(own) - last]]
    furthest = max(map(order.get, earlier), default=-1)
    least, most = (
        sum(event.startswith(kind) for event in expected[: furthest + 1]) - resumed_at
        for kind in ("done", "begin")
    )
    if not least <= counts[-1] <= most:
        raise Failure("an untrue count", f"{counts[-1]}, where it is from {least} to {most}")
    if counts[-1] and "matched" not in told.rpartition("repeats")[2]:
        raise Failure("no self-check", "the repeated steps were not said to match")
    return resumed_at


def shrunk(fails, choices):
    """Give the plainest choices that still fail."""
    for name, (plainest, *_) in (programs.CHOICES | DEATHS).items():
        if choices[name] != plainest and fails(choices | {name: plainest}):
            choices = choices | {name: plainest}
    return choices


def run(cluster, seeds, named=False, shrink=False):
    """Play these seeds on a cluster that has no set-up cell. Give their endings and failures."""
    endings, failures = Counter(), []

    def attempt(seed, choices):
        try:
            with (
                contextlib.redirect_stderr(io.StringIO()),
                contextlib.redirect_stdout(io.StringIO()),
            ):
                return play(cluster, root, seed, choices, named)
        except Failure as failure:
            cluster.restart()
            return failure

    with tempfile.TemporaryDirectory() as text:
        root = Path(text)
        shutil.copy(Path(__file__).with_name("witness.py"), root)
        sys.path.append(text)
        try:
            for seed in sorted(seeds, key=lambda s: choose(s, named)["built in"] == "set-up"):
                ending = attempt(seed, choices := choose(seed, named))
                endings[getattr(ending, "kind", ending)] += 1
                if isinstance(ending, Failure):
                    if shrink:
                        choices = shrunk(
                            lambda c, seed=seed: isinstance(attempt(seed, c), Failure), choices
                        )
                    failures.append(story(seed, choices, ending))
                    print(failures[-1], flush=True)
        finally:
            sys.path.remove(text)
    return endings, failures


def story(seed, choices, failure):
    everything = programs.CHOICES | DEATHS
    unusual = {name: value for name, value in choices.items() if value != everything[name][0]}
    notes = "\n".join(getattr(failure, "__notes__", ()))
    return (
        f"==== Seed {seed}, {unusual}\n{programs.write(choices, 'code')}\n# ---- {failure}\n{notes}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="the first program's")
    parser.add_argument("--shrink", action="store_true", help="make each failure plainer")
    parser.add_argument("--named", action="store_true", help="build in set-up, and name the state")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--device", default="cpu")
    chosen, total, failed, began = parser.parse_args(), Counter(), 0, time.monotonic()
    end = chosen.seed + chosen.programs
    for first in range(chosen.seed, end, BATCH):
        with nbdist.start(2, device=chosen.device, backend=chosen.backend) as running:
            driven = running if hasattr(running, "snapshot") else Magics(running)
            batch = range(first, min(first + BATCH, end))
            found, stories = run(driven, batch, chosen.named, chosen.shrink)
        total, failed = total + found, failed + len(stories)
        print(
            f"{total.total()} programs in {time.monotonic() - began:.0f} s: {dict(total)}",
            flush=True,
        )
    sys.exit(bool(failed))
