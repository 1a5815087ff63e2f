"""Runs the distributed tests that ship in torch's wheel, each as one cell on three ranks."""

import os
import tempfile
import unittest
from pathlib import Path

import torch.distributed as dist

SIZE = 3


def load():
    """On a rank, since importing them changes torch's global settings."""
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(SIZE), INIT_METHOD="file://")
    from torch.testing._internal.distributed import distributed_test

    return distributed_test


def names():
    return [name for name in dir(load().DistributedTest._DistTestBase) if name.startswith("test_")]


def run(cluster, name):
    """Gives "passed" or "skipped", or raises what the cell does."""
    with tempfile.TemporaryDirectory() as folder:
        for part in ("barrier", "test_dir", "init_dir"):
            Path(folder, part).mkdir()
        cell = f"from {__name__} import on_rank\noutcome = on_rank({name!r}, {folder!r})"
        cluster.run(cell, timeout=100)
    return "passed" if "passed" in cluster.pull("outcome") else "skipped"


def on_rank(name, folder):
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
