"""Runs the user's code so that reading and evaluating change nothing that training depends on.

What the code sets itself stays. What a model, a loader or a generator changes in passing is undone
when the code ends, so until then all behaves as in any cell.
"""

import functools
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

import numpy as np
import torch
from torch.nn import Module

from nbdist.rank.integrations import models
from nbdist.rank.isolation import gradients, loaders, modules
from nbdist.rank.isolation.journal import Journal
from nbdist.rank.state import randomness, walk

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


@contextmanager
def isolated(namespace: Mapping[str, Any], device: torch.device) -> Iterator[None]:
    """Shield all that these variables lead to, and the global random state."""
    found: list[walk.Found[Any]] = walk.find(namespace, (Module, *GENERATORS, *loaders.kinds()))
    values = [each.value for each in found]
    known = [*values, *(model for model, _ in models.everyone())]
    own = modules.all_parts(each for each in known if isinstance(each, Module))
    with same_random_state(device), ExitStack() as undo:
        journal = Journal()
        undo.callback(journal.undo)
        for generator in (each for each in values if isinstance(each, GENERATORS)):
            with suppress(NotImplementedError, AttributeError):  # Such as a SystemRandom.
                rewind_afterwards(generator, undo)
        gradients.shield(own.values(), undo)
        modules.shield(own, journal, undo)
        loaders.shield(found, journal, undo)
        if "torch._dynamo" in sys.modules:
            _run_eagerly(undo)
        yield


@contextmanager
def same_random_state(device: torch.device) -> Iterator[None]:
    """Put the global random generators back afterwards."""
    state = randomness.capture(device)
    try:
        yield
    finally:
        randomness.restore(state, device)


@contextmanager
def outside_the_cell(device: torch.device, streams: tuple[TextIO, TextIO]) -> Iterator[None]:
    """Step out of any `with` block that a cell has halted in, back to these standard streams."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        redirect_stdout(streams[0]),
        redirect_stderr(streams[1]),
    ):
        yield


def _run_eagerly(undo: ExitStack) -> None:
    """Run compiled code as it was written, until the user compiles something of their own.

    To compile the job's code again, for another shape or mode, could change the job's own kernels.
    """
    stance, compile_now = undo.enter_context(ExitStack()), torch.compile
    stance.enter_context(torch.compiler.set_stance("force_eager"))

    @functools.wraps(compile_now)
    def compile_for_user(*args: Any, **kwargs: Any) -> Any:
        stance.close()
        return compile_now(*args, **kwargs)

    undo.callback(setattr, torch, "compile", compile_now)
    torch.compile = compile_for_user


def rewind_afterwards(generator: object, undo: ExitStack) -> None:
    match generator:
        case random.Random():
            undo.callback(generator.setstate, generator.getstate())
        case np.random.Generator(bit_generator=bits):
            undo.callback(setattr, bits, "state", bits.state)
        case np.random.RandomState():
            undo.callback(generator.set_state, generator.get_state(legacy=False))
        case torch.Generator():
            undo.callback(generator.set_state, generator.get_state())
