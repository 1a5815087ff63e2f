"""What runs when, and for how long at most."""

from dataclasses import dataclass

LONGEST_MINUTES = 7.75
MARKERS = "gpu and not (simulator or exhaustive)"
# They hold no GPU test, and import packages that are too large to bring.
_NEVER = (
    "tests/display/test_lab.py",
    "tests/display/test_lab_chart.py",
    "tests/display/test_lab_reload.py",
    "tests/hosted",
    "tests/install",
    "tests/runs/test_files.py",
)


@dataclass(frozen=True)
class Stage:
    """A test belongs to the first stage that has its path. `minutes` include the setting up."""

    name: str
    minutes: float
    paths: tuple[str, ...] = ()
    alone: bool = False  # It fills the GPU's memory, or times it.
    word: str = ""  # It has only those tests with this in their names, where stages share a path.


STAGES = (
    # First what rests on the driver and on NCCL's own code, of which the simulator is only a model.
    Stage("hardware", 4.5, ("tests/faults/test_steps.py", "tests/faults/test_nccl_hazards.py")),
    Stage("memory", 3, ("tests/faults/test_memory.py",), alone=True),
    Stage("scripts", 3, ("tests/scripts",)),
    Stage("snapshots", 6, ("tests/long_runs", "tests/runs")),
    Stage("drill", 4, ("tests/gpu", "tests/transports/test_gpu.py", "tests/group")),
    Stage("benchmarks", 5, alone=True),
    *(
        Stage(f"calls-{fault}", 4, ("tests/faults/test_every_call.py",), word=fault)
        for fault in ("raises", "skips", "differs", "dies")
    ),
    Stage("models", 3, ("tests/faults/test_models.py", "tests/faults/test_untouched.py")),
    Stage("faults", 5.5, ("tests/faults",)),
    Stage("training", 3.5, ("tests/frameworks", "tests/lessons", "tests/library")),
    Stage("checking", 3, ("tests/checking", "tests/mistakes", "tests/debugger")),
    Stage("collectives", 5, ("tests",)),  # And every GPU test that no other stage has.
)
BENCHMARKS = ("benchmarks.nccl_step", "benchmarks.resuming gpu", "benchmarks.gpu")


def selection(stage, only=""):
    """Give pytest's arguments for a stage's tests, or for those of them that match `only`."""
    ignored = list(_NEVER)
    for earlier in STAGES:
        if earlier.name == stage.name:
            break
        ignored += [path for path in earlier.paths if path not in stage.paths]
    words = " and ".join(f"({each})" for each in (stage.word, only) if each)
    return ["-m", MARKERS, "-k", words, *stage.paths, *(f"--ignore={path}" for path in ignored)]


def seconds_for(stage, saved):
    """A stage may also use what earlier ones `saved`, and must make up for what they overran."""
    return min(60 * stage.minutes + saved, 60 * max(LONGEST_MINUTES, stage.minutes))


def in_turns(chosen, together):
    """Group the stages that run at the same time."""
    shared = [stage for stage in chosen if together and not stage.alone]
    turns = [[stage] for stage in chosen if stage not in shared]
    return [*turns, shared] if shared else turns
