"""Runs the distributed tests that ship in torch's wheel, each as one cell on three ranks."""

import os
import tempfile
import unittest
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import torch.distributed as dist

SIZE = 3


def load():
    """On a rank, since importing them changes torch's global settings."""
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(SIZE), INIT_METHOD="file://")
    from torch.testing._internal.distributed import distributed_test

    return distributed_test


def names():
    return [name for name in dir(load().DistributedTest._DistTestBase) if name.startswith("test_")]


def run(cluster, name, patient=False):
    """Gives "passed" or "skipped", or raises what the cell does."""
    with tempfile.TemporaryDirectory() as folder:
        for part in ("barrier", "test_dir", "init_dir"):
            Path(folder, part).mkdir()
        cell = f"from {__name__} import on_rank\noutcome = on_rank({name!r}, {folder!r}, {patient})"
        cluster.run(cell, timeout=100)
    return "passed" if "passed" in cluster.pull("outcome") else "skipped"


def on_rank(name, folder, patient):
    suite = load()
    from torch.testing._internal import common_utils

    os.environ["TEMP_DIR"], suite.INIT_METHOD = folder, f"file://{folder}/init_dir/shared"
    suite.Barrier.barrier_id = 0

    class Case(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        pass

    case = Case(name)
    case.rank, case.file_name = int(os.environ["RANK"]), f"{folder}/store"
    test = getattr(Case, name)
    if getattr(test, "__unittest_skip__", False):
        return "skipped"
    common_utils.set_rng_seed()
    dist.init_process_group("gloo", case.init_method, rank=case.rank, world_size=SIZE)
    try:
        with _without_timeouts(suite, case) if patient else nullcontext():
            test(case)
    except unittest.SkipTest:
        return "skipped"
    except SystemExit as exit:
        if exit.code not in [skip.exit_code for skip in suite.TEST_SKIPS.values()]:
            raise
        return "skipped"
    finally:
        dist.destroy_process_group()
    return "passed"


@contextmanager
def _without_timeouts(suite, case):
    """So that neither a short timeout nor a barrier of files races with a diagnosis."""
    barrier = dist.monitored_barrier
    with (
        patch.object(suite, "timedelta", lambda **_: timedelta(days=1)),
        patch.object(dist, "monitored_barrier", lambda group=None, *_, **__: barrier(group)),
        patch.object(case, "_barrier"),
    ):
        yield
