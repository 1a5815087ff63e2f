"""Takes away each probed name in turn, in a child, and prints what a rank then does.

A name is renamed throughout its library where that can be done, as a new version would, so that
the library itself goes on working.
"""

import functools
import gc
import importlib
import json
import os
import sys
import traceback
import types
from contextlib import suppress


def rename(owner, name):
    new = f"{name}_renamed"

    def renamed(code):
        constants = [renamed(c) if isinstance(c, types.CodeType) else c for c in code.co_consts]
        names = [new if each == name else each for each in code.co_names]
        return code.replace(co_names=tuple(names), co_consts=tuple(constants))

    module = getattr(owner if isinstance(owner, type) else type(owner), "__module__", "")
    package = getattr(owner, "__name__", "") if module == "builtins" else module.rsplit(".", 1)[0]
    for function in users().get(name, ()):
        if package and str(function.__module__).startswith(package):
            function.__code__ = renamed(function.__code__)
    holders = owner.__mro__ if isinstance(owner, type) else [owner, *type(owner).__mro__]
    for holder in holders:
        if name in getattr(holder, "__dict__", ()):
            setattr(holder, new, vars(holder)[name])
            delattr(holder, name)


@functools.cache
def users():
    """The functions of other libraries', by each name that they use."""
    from nbdist.probes.probe import _names_in

    found = {}
    for each in gc.get_objects():
        if type(each) is types.FunctionType and not str(each.__module__).startswith(OURS):
            for name in set(_names_in(each.__code__)):
                found.setdefault(name, []).append(each)
    return found


OURS = ("nbdist", "tests", "__main__")


def remove(module, need):
    """False if the name is in a type of C's, which cannot be changed."""
    *path, last = need.split(".")
    owner = functools.reduce(getattr, path, sys.modules[module])
    for name in last.split("|"):
        with suppress(TypeError, AttributeError):
            rename(owner, name)
        if hasattr(owner, name):
            return False
    return True


def be_a_rank(probe, name):
    """Raises unless the loss of `name` is named, and nothing unsafe can follow from it."""
    import torch
    import torch.distributed as dist

    from nbdist import probes
    from nbdist.probes.probe import UnsupportedVersion

    assert probe in probes.check(on_gpu=dist.is_nccl_available()) and name in probe.notice()
    if probe.kind == "essential":
        if not probe.only_on_gpu:
            with expect(UnsupportedVersion):
                importlib.import_module("nbdist.rank.bootstrap").preload()
        return
    assert (probe.notice() in probes.unguarded()) == (probe.kind == "safeguard")

    from nbdist import DistributedError
    from nbdist.group import world
    from nbdist.rank.integrations import optimizers
    from nbdist.rank.integrations.marks import Marks
    from nbdist.rank.recovery import inventory
    from nbdist.rank.recovery.healing import Recovery

    store = dist.HashStore()
    Recovery(world.join(store, 0, 1), store, None)
    optimizers.watch(lambda turn: None)
    Marks(8, None, lambda: None).install()
    x = torch.ones(2)
    for _ in range(3):
        dist.all_reduce(x)
    if probe in (probes.DDP, probes.FSDP):
        # Made without their constructors, which a half-renamed torch may not get through.
        kind = torch.nn.parallel.DistributedDataParallel
        if probe is probes.FSDP:
            kind = type("Sharded", (dist.fsdp.FSDPModule, torch.nn.Module), {})
        model = object.__new__(kind)
        torch.nn.Module.__init__(model)
        (unchecked,) = inventory.take({"model": model}, True).unchecked
        assert unchecked.name == "`model`" and unchecked.refuses and name in unchecked.why
        with expect(DistributedError):
            model(x)


def expect(kind):
    import pytest

    return pytest.raises(kind)


def main():
    import pytest  # noqa: F401
    import torch.distributed as dist

    from nbdist import probes

    wanted = [p for p in probes.ALL if dist.is_nccl_available() or not p.only_on_gpu]
    needs = [(p, m, n) for p in wanted for m, names in p.needs.items() for n in names.split()]
    for module in {module for _, module, _ in needs} | {"ipykernel.ipkernel", "zmq"}:
        with suppress(ImportError):
            importlib.import_module(module)
    users()
    gc.freeze()
    outcomes = {}
    for probe, module, need in needs:
        is_pythons = module in ("sys", "pickle")  # Not even this script would run without them.
        if need.endswith("?") or need.startswith("*") or module not in sys.modules or is_pythons:
            continue
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            outcome = ""
            try:
                if remove(module, need):
                    be_a_rank(probe, need.rpartition(".")[2].split("|")[0])
                    outcome = "closed"
            except BaseException:
                outcome = traceback.format_exc()[-700:]
            os.write(writing, outcome.encode())
            os._exit(0)
        os.close(writing)
        with os.fdopen(reading) as pipe:
            outcome = pipe.read()
        if (status := os.waitpid(child, 0)[1]) or outcome:
            outcomes[f"{probe.loss[:20]}: {module}.{need}"] = outcome or f"status {status}"
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()
