"""Takes an image of a rank: its variables, its cell's place, and all that those lead to."""

import gc
import importlib
import logging
import os
import pickle
import re
import select
import signal
import sys
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nbdist import gc_pause
from nbdist.rank.resume import bulk, libraries, objects, settings, streams, tensors, ways
from nbdist.rank.resume.frames import Frame
from nbdist.rank.resume.places import Place
from nbdist.rank.resume.recipes import Unkeepable, rebuilder
from nbdist.rank.resume.slots import Unresumable
from nbdist.rank.resume.streams import Call, Reader, Writer
from nbdist.rank.state import walk

_TRIAL_SECONDS = 20.0
_MAX_FAILURES = 100
_REMEDY = (
    "Make it in a `%%distributed --setup` cell, which a new rank runs again, or leave it out of "
    "its owner's `__getstate__`"
)


class Draft(NamedTuple):
    """An image that has yet to be stored."""

    header: dict[str, Any]  # Of built-in types alone.
    blobs: list[Tensor]
    noted: list[Any]
    is_early: bool  # It lacks what a later one may not, such as a graph that a tensor still has.


@dataclass
class _Root:
    """One part of an image, which is written with all that it leads to."""

    call: Call
    variables: Mapping[str, Any]  # To say where a value is.
    name: str = ""  # It may be left out, under this name, unless it is `needed`.
    needed: bool = True


class Photographer:
    """Takes a rank's images. It remembers what it has had to leave out. Main thread only."""

    def __init__(self, namespace: dict[str, Any], hidden: Mapping[str, Any]) -> None:
        self.bulks = bulk.Bulks()
        self._namespace, self._hidden = namespace, hidden
        self._environ, self._modules = set(os.environb.items()), set(sys.modules)
        self._listed: list[str] = []
        self._imports: tuple[list[str], list[str]] = [], []
        self._loggers = set(logging.root.manager.loggerDict)
        self._set_up: dict[str, set[int]] = {}  # The objects that each set-up variable led to.
        self._outside: dict[ways.Way, int] = {}  # What a new rank makes for itself, and its id.
        self._inputs: set[str] = set()  # What the set-up has from other cells.
        self._left_out: dict[str, int] = {}

    def note_set_up(self, names: Collection[str], reads: Collection[str]) -> None:
        """Note that a new rank will make these variables, from those, before it reads an image."""
        self._inputs |= set(reads) - self._set_up.keys()
        made = {name: self._namespace[name] for name in names if name in self._namespace}
        reached = {id(each.value) for each in walk.find(made, object)}
        self._set_up |= dict.fromkeys(made, reached)

    def remade(self) -> dict[str, Any]:
        """Give what a new rank has before it reads an image: those variables, and the modules."""
        modules = {f"<{name}>": sys.modules[name] for name in self._imported()[1]}
        return {n: self._namespace[n] for n in self._set_up if n in self._namespace} | modules

    def take(
        self,
        place: Place | None,
        used: Collection[str],
        named: Mapping[str, Any] | None,
        others: Collection[str],
        with_trial: bool,
    ) -> Draft:
        """Take an image, or raise Unresumable with the variable that cannot be in it.

        It holds the variables that are `used`, those that their functions use, and each of the
        `others` that can be kept. `named` is kept beside them; with None, nothing but the used
        variables is. A trial reads it back.
        """
        self.bulks.begin_image()
        for _ in range(_MAX_FAILURES):
            writer = Writer(objects.choose, self._stand_ins(), place.running if place else None)
            self.bulks.attach(writer)
            written: list[tuple[int, _Root]] = []
            needed, is_early = 0, False
            try:
                with gc_pause.paused():
                    for root in self._roots(writer, place, used, named, others):
                        written.append((writer.count, root))
                        writer.write(root.call.function, *root.call.arguments)
                        if root.needed:
                            needed, is_early = len(writer.noted), writer.is_early
            except Exception as error:
                if not _drop_local(place, writer.latest):
                    self._do_without(writer.latest, written[-1][1], error)
                continue
            if writer.learn_identities() or self.bulks.were_late(writer):
                continue
            header = self._header(writer, [root for _, root in written])
            if with_trial and (failure := self._try(header, writer.blobs)):
                root = [root for first, root in written if first <= failure[0]][-1]
                self._do_without(None, root, Unkeepable(f"it cannot be rebuilt ({failure[1]})"))
                continue
            graphs = (each for each in writer.noted[:needed] if isinstance(each, Tensor))
            is_early = is_early or any(map(tensors.awaits_backward, graphs))
            if named is not None:
                self.bulks.keep_used()
            return Draft(header, writer.blobs, writer.noted, is_early)
        raise Unresumable(f"over {_MAX_FAILURES} values cannot be kept. {_REMEDY}")

    def take_inputs(self) -> Draft | None:
        """Take an image of the variables that the set-up cells had from other cells, if any."""
        names = self._namespace
        inputs = [
            n for n in self._inputs & names.keys() if self._hidden.get(n, self) is not names[n]
        ]
        with suppress(Unresumable):
            return self.take(None, inputs, None, (), False) if inputs else None
        return None

    def _roots(
        self,
        writer: Writer,
        place: Place | None,
        used: Collection[str],
        named: Mapping[str, Any] | None,
        others: Collection[str],
    ) -> Iterator[_Root]:
        names, done = self._namespace, set[str]()

        def wanted(needed: bool) -> Iterator[_Root]:
            while writer.wanted:
                name = writer.wanted.popleft()
                if name in done or name not in names or self._hidden.get(name, done) is names[name]:
                    continue
                done.add(name)
                if needed or self._left_out.get(name) != id(names[name]):
                    yield _Root(
                        Call(bind_name, (name, names[name])), {name: names[name]}, name, needed
                    )

        # First, since a library may set its own names from these.
        for call, values in libraries.sessions() if place is not None else ():
            yield _Root(call, values)
        writer.wanted += sorted(used)
        yield from wanted(True)
        if named is None:
            return
        frames = place.frames() if place else []
        own = {name: each for frame in frames for name, each in frame.variables().items()}
        yield _Root(Call(streams.result, ("place", place)), own)
        yield _Root(Call(streams.result, ("named", dict(named))), named)
        process = settings.capture(settings.OF_THE_PROCESS)
        yield _Root(Call(streams.result, ("settings", process)), process)
        for owner, values in settings.of_libraries():
            yield _Root(Call(settings.assign, (owner, values)), values)
        if "__file__" in names:  # A script has no set-up cell in which to patch a library.
            own_modules = (vars(sys.modules[name]) for name in self._imported()[1])
            files = [each.get("__file__") or "" for each in (names, *own_modules)]
            for owner, values in libraries.patches(files):
                patched = {f"{owner.__name__}.{name}": each for name, each in values.items()}
                yield _Root(Call(settings.assign, (owner, values)), patched)
        for module in self._imported()[1]:
            for owner, values in settings.of_users_module(sys.modules[module]):
                variables = {f"{owner.__name__}.{name}": each for name, each in values.items()}
                name = owner.__qualname__ if isinstance(owner, type) else ""
                if values and os.path.exists(vars(sys.modules[module]).get("__file__") or ""):
                    yield _Root(Call(settings.assign_in, (module, name, values)), variables)
        yield from wanted(True)
        if "__file__" in names:
            yield _Root(
                Call(libraries.set_grafts, (libraries.grafts(streams.library_classes()),)), {}
            )
        if "<messages>" not in self._left_out:
            yield _Root(
                Call(settings.set_messages, settings.of_messages(self._loggers)),
                {},
                "<messages>",
                False,
            )
        writer.wanted += others
        yield from wanted(False)

    def _stand_ins(self) -> dict[int, Call]:
        known = {id(self._namespace): Call(streams.namespace, ())}
        known |= {id(shared): call for shared, call in settings.shared_dictionaries()}
        for name in ("stdin", "stdout", "stderr"):
            known[id(getattr(sys, name))] = Call(streams.attribute_of, ("sys", name))
        remade = self.remade() if self._outside else {}
        for way, key in list(self._outside.items()):
            with suppress(LookupError, AttributeError):
                if id(ways.follow(remade, way)) == key:
                    known[key] = Call(streams.outside, (way,))
                    continue
            del self._outside[way]
        return known

    def _do_without(self, culprit: Any, root: _Root, error: Exception) -> None:
        """Arrange for the next attempt to get round what this one has failed at."""
        if culprit is not None and (holder := ways.to_holder(culprit, self.remade())):
            value, way = holder
            variable = way[0][1]
            if way not in self._outside and id(value) in self._set_up.get(variable, [id(value)]):
                self._outside[way] = id(value)
                return
        if not root.needed:
            self._left_out[root.name] = id(self._namespace.get(root.name))
            return
        paths = [
            each.path for each in walk.find(root.variables, type(culprit)) if each.value is culprit
        ]
        where = (
            f"`{paths[0] if paths else root.name}`" if paths or root.name else "a local variable"
        )
        why = str(error) if isinstance(error, Unkeepable) else f"{type(error).__name__}: {error}"
        raise Unresumable(f"{where} cannot be kept ({why}). {_REMEDY}") from None

    def _imported(self) -> tuple[list[str], list[str]]:
        """Give the modules that cells have imported, and those of them that are the user's."""
        if self._listed != (now := list(sys.modules)):
            new = (name for name in now if name not in self._modules)
            names = [name for name in new if name[:2] != "__" and not name.startswith("nbdist.")]
            self._imports = names, [name for name in names if streams.is_users_module(name)]
            self._listed = now
        return self._imports

    def process(self, for_disk: bool) -> dict[str, Any]:
        """Give what a new process needs before it can read an image, in built-in types."""
        own = {name: vars(sys.modules[name]).get("__file__") for name in self._imported()[1]}
        changed = os.environb.items() - self._environ
        changed = {each for each in changed if each[0] not in libraries.OF_ONE_PROCESS}
        return {
            "environ": {k: v for k, v in changed if not (for_disk and is_secret(os.fsdecode(k)))},
            "directory": os.getcwd(),
            "path": list(sys.path),
            "imports": self._imported()[0],
            "files": own,
        }

    def _header(self, writer: Writer, roots: list[_Root]) -> dict[str, Any]:
        in_frames = {
            each.globals.get("__name__", "") for each in writer.noted if type(each) is Frame
        }
        graphs = [way for way in self._outside if _is_torchs(ways.follow(self.remade(), way))]
        return {
            "stream": writer.file.getvalue(),
            "count": writer.count,
            "versions": versions({"torch", *(name.partition(".")[0] for name in in_frames)}),
            "needed": [root.name for root in roots if root.name and root.needed],
            "others": [root.name for root in roots if root.name and not root.needed],
            "outside": list(self._outside),
            "in place": self._ways_to(writer.blobs) if graphs else {},
        }

    def _ways_to(self, blobs: list[Tensor]) -> dict[int, ways.Way]:
        """Give the blobs that the set-up makes, whose addresses a CUDA graph of its may hold."""
        found: dict[int, ways.Way] = {}
        for each in walk.find(self.remade(), Tensor):
            way = ways.of(each.trail)
            for tensor, own in ((each.value, way), (each.value.grad, (*way, (".{}", "grad")))):
                if tensor is not None and type(tensor) in (Tensor, torch.nn.Parameter):
                    found.setdefault(tensor.untyped_storage().data_ptr(), own)
        addresses = {number: blob.data_ptr() for number, blob in enumerate(blobs)}
        return {number: found[at] for number, at in addresses.items() if at in found}

    def _try(self, header: dict[str, Any], blobs: list[Tensor]) -> tuple[int, str] | None:
        """Read an image in a fork, which it may spoil. Give the pickle that fails, and how."""
        readable, writable = os.pipe()
        with warnings.catch_warnings(action="ignore"):  # That this process has threads.
            child = os.fork()
        if not child:
            try:
                os.write(writable, pickle.dumps(self._read_in_trial(header, blobs)))
            finally:
                os._exit(0)
        try:
            os.close(writable)
            ready = select.select([readable], [], [], _TRIAL_SECONDS)[0]
            answer = os.read(readable, 2**16) if ready else b""
        finally:
            os.close(readable)
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
        return pickle.loads(answer) if answer else None

    def _read_in_trial(self, header: dict[str, Any], blobs: list[Tensor]) -> tuple[int, str] | None:
        torch.set_num_threads(1)
        gc_pause.paused().__enter__()
        gc.unfreeze()  # A rebuilder may look through this process's objects.
        remade, cpu = self.remade(), torch.device("cpu")
        reader = Reader(header["stream"], self._namespace, cpu)
        reader.is_trial, reader.outside = True, lambda way: ways.follow(remade, way)
        reader.blob = lambda n, on_gpu: (
            torch.empty_like(blobs[n], device=cpu) if on_gpu else blobs[n]
        )
        for number in range(header["count"]):
            try:
                reader.load()
            except Exception as error:
                if "CUDA" in str(error):  # No fork can use it, so this shows nothing.
                    return None
                return number, f"{type(error).__name__}: {error}"[:1000]
        return None


@rebuilder
def bind_name(reader: Reader, name: str, value: Any) -> None:
    reader.namespace[name] = value


def _drop_local(place: Place | None, culprit: Any) -> bool:
    """Leave out the locals that lead to `culprit`, and that their functions have done with."""
    dropped = False
    for frame in place.frames() if place else ():
        for name, value in frame.variables().items():
            if any(each.value is culprit for each in walk.find({"local": value}, type(culprit))):
                dropped |= frame.drop(name)
    return dropped


def is_secret(name: str) -> bool:
    """Say whether a variable is named as a credential is. People pass a run's folder on."""
    return bool(re.search(r"(^|_)(token|key|secret|password|credentials?)$", name, re.I))


def versions(libraries: Collection[str]) -> dict[str, str]:
    """Give the versions of Python and of these libraries, whose code an image is a place in."""
    found = {"Python": ".".join(map(str, sys.version_info[:2]))}
    for name in sorted(libraries):
        if name not in ("", "__main__", "nbdist") and not streams.is_users_module(name):
            with suppress(ImportError):
                version = getattr(importlib.import_module(name), "__version__", "")
                found[name] = str(version).partition("+")[0]
    return found


def _is_torchs(value: Any) -> bool:
    return type(value).__module__.startswith("torch.")
