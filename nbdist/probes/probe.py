"""Finds out whether a library still has the private names that one part of nbdist uses."""

import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib.machinery import PathFinder
from types import CodeType
from typing import Any, Literal


class UnsupportedVersion(ImportError):
    """A library lacks something that no rank can do without."""


@dataclass(eq=False)
class Probe:
    """What one part needs, and what it costs to be without that part.

    `needs` lists names by module. `Class.name` may be an attribute of the instances, and
    `*.name` is one that the module reads from any object. `a|b` is either of two names, and
    `name?` is used only where it exists.
    """

    kind: Literal["essential", "safeguard", "optimisation"]
    loss: str  # A sentence, without its full stop.
    needs: Mapping[str, str]
    only_on_gpu: bool = False
    failure: str | None = None
    remedy: str | None = None  # Where a version is not to blame.

    def holds(self) -> bool:
        """Imports nothing: a module that is not loaded yet is judged by its compiled code."""
        if self.failure is None and (missing := list(self._missing())):
            self.failure = f"{', '.join(missing)} {'is' if len(missing) == 1 else 'are'} missing"
        return self.failure is None

    def run(self, install: Callable[..., object], *arguments: Any) -> None:
        """Call `install` if the probe holds. If that raises, the probe has failed."""
        if self.holds():
            try:
                install(*arguments)
            except Exception as error:
                self.failure = f"{type(error).__name__}: {error}"

    def fail(self, why: str, remedy: str) -> None:
        self.failure, self.remedy = why, remedy

    def require(self) -> None:
        if not self.holds():
            raise UnsupportedVersion(self.notice())

    def notice(self) -> str:
        library = next(iter(self.needs)).partition(".")[0]
        remedy = self.remedy or f"Upgrade nbdist, or install an earlier {library}."
        return f"{self.loss}: {self.failure}. {remedy}"

    def _missing(self) -> Iterator[str]:
        for module, names in self.needs.items():
            for name in names.split():
                owner, dot, last = name.rpartition(".")
                paths = [owner + dot + each for each in last.split("|")]
                if not name.endswith("?") and not any(_exists(module, path) for path in paths):
                    yield f"{module}.{paths[0]}"


def _exists(module: str, path: str) -> bool:
    *owners, last = path.split(".")
    if (owner := sys.modules.get(module)) is None or owners == ["*"]:
        names = _names_in_module(module)
        return names is None or names >= {*owners, last} - {"*"}
    try:
        owner = functools.reduce(getattr, owners, owner)
    except AttributeError:
        return False
    return hasattr(owner, last) or (isinstance(owner, type) and _is_set_by(owner, last))


@functools.cache
def _names_in_module(module: str) -> frozenset[str] | None:
    """None if its library is not installed, so that nothing can need it."""
    library, *parts = module.split(".")
    spec: Any = getattr(sys.modules.get(library), "__spec__", None) or PathFinder.find_spec(library)
    if spec is None:
        return None
    for part in parts:
        spec = spec and PathFinder.find_spec(part, spec.submodule_search_locations or [])
    code = spec and spec.loader and spec.loader.get_code(spec.name)
    return frozenset(_names_in(code) if code else ())


@functools.cache
def _is_set_by(kind: type, attribute: str) -> bool:
    """Whether one of a class's methods assigns that attribute."""
    members = (member for base in kind.__mro__ for member in vars(base).values())
    functions = (inspect.unwrap(each) for each in members if inspect.isfunction(each))
    return any(
        step.opname == "STORE_ATTR" and step.argval == attribute
        for function in functions
        if inspect.isfunction(function) and attribute in function.__code__.co_names
        for step in dis.get_instructions(function)
    )


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
