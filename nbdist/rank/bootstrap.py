"""Turns a freshly forked process into a rank."""

import ctypes
import gc
import importlib
import multiprocessing
import multiprocessing.context
import os
import random
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import numpy
import torch

from nbdist import probes
from nbdist.logs import log
from nbdist.protocol.control import Spawn
from nbdist.rank import settings
from nbdist.rank.ipython import engine
from nbdist.rank.runtime import Runtime
from nbdist.serialization import definitions

_PR_SET_PDEATHSIG = 1


def preload() -> None:
    """Import in the fork server what every rank will, so that it is done once and shared."""
    engine.preload()
    for name in (
        "nbdist.serialization.payload",
        "nbdist.serialization.tensors",
        "nbdist.collectives.objects",
    ):
        importlib.import_module(name)
    for probe in probes.check(on_gpu=False):  # Here, so that it reads each module's code once.
        log.warning("%s", probe.notice())
    probes.ENGINE.require()
    _fork_workers_by_default()
    probes.PICKLING.require()


def preload_compiler(between_modules: Callable[[], None]) -> None:
    """Import torch's compiler for the ranks to come, whose first optimiser would take seconds."""
    bystander = SimpleNamespace(find_spec=lambda *_: between_modules())
    sys.meta_path.insert(0, bystander)
    try:
        importlib.import_module("torch._dynamo")
        probes.check(on_gpu=False)  # It reads the classes that this has loaded, for every rank.
        log.info("Process %d has imported torch's compiler.", os.getpid())
    except Exception:
        log.exception("torch's compiler cannot be imported.")
    finally:
        sys.meta_path.remove(bystander)


def run(order: Spawn, url: str, key: str, folder: Path) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    os.environ.update(order.env)
    if order.threads is not None:
        os.environ["OMP_NUM_THREADS"] = str(order.threads)
        torch.set_num_threads(order.threads)
    # Every rank has inherited the same random state.
    random.seed()
    numpy.random.seed()
    torch.seed()
    # DataLoader workers leave sockets and semaphores, which after a SIGKILL the agent must find.
    config = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    config |= {"tempdir": str(folder), "semprefix": f"/mp{os.getpid()}"}
    # Or a worker might collect an old loader's iterator, and try to end the rank's other workers.
    os.register_at_fork(after_in_child=gc.freeze)
    if order.script is None:
        definitions.carry_into_spawned_children()
    device = torch.device(order.device)
    if device.type == "cuda":
        device = settings.choose_gpu(device, order.gpus)
        torch.cuda.set_device(device)
    log.info("Process %d is %s of %d, on %s.", os.getpid(), order.engine, order.size, device)
    Runtime(order, device, url, key, folder).run()


def _fork_workers_by_default() -> None:
    """Make fork the default start method. Python 3.14's has each worker import torch again.

    `set_start_method` can be called only once, so that is left to the user.
    """
    if sys.platform == "linux":
        default = multiprocessing.context._default_context
        default._default_context = multiprocessing.get_context("fork")  # type: ignore[attr-defined]
