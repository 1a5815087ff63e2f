"""What to ask of sbatch and srun. The user's arguments come last, and so have the last word."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from nbdist.coordinator import placement
from nbdist.protocol.options import Options

# --gres and --tres-per-task name other things too, such as scratch space.
_ASKS_FOR_GPUS = re.compile(
    r"(?:^| )(?:-G|--gpus|--ntasks-per-gpu|--(?:gres|tres-per-task)[= ](?:\S*[,/:])?gpu\b)"
)
_COUNTS_TASKS = re.compile(r"(?:^| )(?:-n|--ntasks|--gpus-per-task)")
_CHOOSES_NODES = re.compile(r"(?:^| )(?:-N|--nodes|-w|--nodelist|-F|--nodefile)")
_PER_TASK = ("SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_TRES_BIND")
# Without it, a task that fails at the start would leave the others waiting.
_STEP = ("--kill-on-bad-exit=1", "--wait=0", "--input=all", "--export=ALL")


def with_users_defaults(options: Options, environ: Mapping[str, str]) -> Options:
    """GPUs that sbatch's variables ask for count as those that its arguments do."""
    names = ("GPUS", "GPUS_PER_NODE", "GPUS_PER_TASK", "GRES", "TRES_PER_TASK")
    given = {name.lower().replace("_", "-"): environ.get(f"SBATCH_{name}") for name in names}
    words = [f"--{flag}={value}" for flag, value in given.items() if value]
    return replace(options, launcher_args=(*words, *options.launcher_args))


def partition(options: Options, environ: Mapping[str, str]) -> str | None:
    return _last_value(options, "-p|--partition") or environ.get("SBATCH_PARTITION")


def clusters(options: Options, environ: Mapping[str, str]) -> str | None:
    return _last_value(options, "-M|--clusters?") or environ.get("SBATCH_CLUSTERS")


def _last_value(options: Options, flags: str) -> str | None:
    found, words = None, options.launcher_args
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if match := re.fullmatch(rf"(?:{flags})(?:=|$|(?<!\w\w))(.*)", word):
            found = match[1] or following
    return found


def for_job(options: Options, gpus: bool) -> list[str]:
    """sbatch's arguments. `gpus` is whether to ask for them, unless the user does."""
    words = ["--job-name=nbdist", "--no-requeue"]
    gpus = gpus and not _any(_ASKS_FOR_GPUS, options.launcher_args)
    if options.hosts:
        counts = placement.counts([count for _, count in options.hosts], options.n)
        most = max(count or 1 for count in counts)
        words += [*_on_hosts(options), f"--cpus-per-task={most}"]
        if gpus:
            words.append(f"--gpus-per-node={most}")
    else:
        if options.n:
            words.append(f"--ntasks={options.n}")
        if gpus:
            words.append("--gpus-per-task=1")
        if gpus and not options.n and not _any(_COUNTS_TASKS, options.launcher_args):
            words.append("--ntasks-per-node=1")
            # Slurm 24.11 refuses --gpus-per-task unless tasks or nodes are counted.
            if not _any(_CHOOSES_NODES, options.launcher_args):
                words.append("--nodes=1")
    return [*words, *options.launcher_args]


def job_command(options: Options) -> list[str]:
    """What that job's script runs, up to the agent's command."""
    srun = ["srun", *_STEP, "--whole"]
    if _any(_ASKS_FOR_GPUS, options.launcher_args):
        return srun
    # Our --gpus-per-task was only for counting. NCCL wants each task to see all of its node's,
    # and --gpu-bind=none shows none at all on Slurm 22.05.
    return ["env", *(word for name in _PER_TASK for word in ("-u", name)), *srun]


def for_step(options: Options, environ: Mapping[str, str]) -> list[str]:
    """srun's arguments in the allocation that the notebook has. It may be in a step itself."""
    words = [*_STEP, "--overlap", "--job-name=nbdist"]
    nodes = int(environ.get("SLURM_JOB_NUM_NODES") or environ.get("SLURM_NNODES") or 1)
    nodes = min(nodes, options.n or nodes)
    by_task = "SLURM_GPUS_PER_TASK" in environ or "gpu" in environ.get("SLURM_TRES_PER_TASK", "")
    if options.hosts:
        words += [*_on_hosts(options), "--whole"]
    elif by_task or _any(_COUNTS_TASKS, options.launcher_args):
        if options.n:
            words += [f"--nodes={nodes}", f"--ntasks={options.n}"]
    else:
        words += [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--whole"]
    return [*words, *options.launcher_args]


def _on_hosts(options: Options) -> list[str]:
    names = [host for host, _ in options.hosts]
    return [
        f"--nodelist={','.join(names)}",
        f"--nodes={len(names)}",
        f"--ntasks={len(names)}",
        "--ntasks-per-node=1",
    ]


def _any(pattern: re.Pattern[str], words: Sequence[str]) -> bool:
    return bool(pattern.search(" ".join(words)))
