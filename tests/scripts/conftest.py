"""Runs `nbdist run` and torchrun as a user does, and checks that neither leaves a process."""

import os
import shutil
import subprocess
import textwrap
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from tests.support.leaks import assert_all_end, wait_until

PROGRAMS = Path(__file__).parent / "programs"
NBDIST, TORCHRUN = ("nbdist", "run"), ("torchrun",)
TWO = "--nproc-per-node=2"


class Command:
    """A command in a folder, with its output in files there."""

    def __init__(self, words, folder, env, **streams):
        self.folder, mark = folder, uuid.uuid4().hex
        self._files = [folder / f"{mark}.{name}" for name in ("out", "err")]
        env = {name: str(value) for name, value in env.items()} | {"COMMAND_MARK": mark}
        with self._files[0].open("w") as out, self._files[1].open("w") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err} | streams
            self.process = subprocess.Popen(
                list(map(str, words)), cwd=folder, env=os.environ | env, **streams
            )
        self._mark = mark

    @property
    def out(self):
        return self._files[0].read_text()

    @property
    def err(self):
        return self._files[1].read_text()

    def processes(self):
        """All that it has started, whoever's children they are now."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("COMMAND_MARK") == self._mark:
                    found.append(process)
        return found

    def until(self, condition, seconds=90):
        wait_until(lambda: condition() or self.process.poll() is not None, seconds)
        assert condition(), self.err
        return self

    def until_slow(self):
        return self.until((self.folder / "slow").exists)

    def ends(self, code=0, seconds=200, leaves=False):
        assert self.process.wait(seconds) == code, self.err
        if not leaves:
            assert_all_end(self.processes(), 5)
        return self


@pytest.fixture
def command(tmp_path):
    """`command(*words, folder=…, env=…)` starts one, in a folder that has the programs."""
    started = []

    def start(*words, folder=".", env=None, **streams):
        if not (tmp_path / folder / "events.py").exists():
            ignored = shutil.ignore_patterns("__pycache__")
            shutil.copytree(PROGRAMS, tmp_path / folder, dirs_exist_ok=True, ignore=ignored)
        env = {"TMPDIR": tmp_path, **(env or {})}
        started.append(Command(words, tmp_path / folder, env, **streams))
        return started[-1]

    yield start
    for each in started:
        with each.process:
            for process in each.processes():
                with suppress(psutil.Error):
                    process.kill()


@pytest.fixture
def script(command, tmp_path):
    """`script(code, *flags)` starts `nbdist run` on two CPU ranks."""

    def start(code, *flags, arguments=(), runner=NBDIST, gpus=False, env=None, **rest):
        (tmp_path / "train.py").write_text(textwrap.dedent(code).lstrip("\n"))
        env = ({} if gpus else {"CUDA_VISIBLE_DEVICES": ""}) | (env or {})
        return command(*runner, TWO, *flags, "train.py", *arguments, env=env, **rest)

    return start


def assert_same_results(ours, theirs):
    """Compare the bits of all that two commands have left in `result`."""
    names = [sorted(p.name for p in (c.folder / "result").iterdir()) for c in (ours, theirs)]
    assert names[0] == names[1] != []
    for name in set(names[0]) - {"training_args.bin"}:
        files = [c.folder / "result" / name for c in (ours, theirs)]
        if name.endswith(".pt"):
            loaded = [torch.load(file, weights_only=False) for file in files]
            assert _bits(loaded[0]) == _bits(loaded[1]), name
        else:
            assert files[0].read_bytes() == files[1].read_bytes() != b"", name


def _bits(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.tolist()
    if isinstance(value, dict):
        return {key: _bits(each) for key, each in value.items()}
    return list(map(_bits, value)) if isinstance(value, list | tuple) else value
