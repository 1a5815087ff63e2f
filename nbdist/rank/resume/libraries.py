"""Keeps what a program has done to its libraries, which importing them again would not redo."""

import ast
import functools
import inspect
import linecache
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from torch.nn import Module

from nbdist.rank.resume import settings, streams
from nbdist.rank.resume.recipes import Recipe, loaded, rebuilder, reducer
from nbdist.rank.resume.streams import NAMES, Call, Reader, Writer

OF_ONE_PROCESS = (b"WANDB_SERVICE",)  # Variables that name what dies with a rank.
_KEPT_ELSEWHERE = ("sys.", "torch.backends.", "nbdist.")
_NO_GRAFTS = {"torch", "nbdist", "__main__", *sys.stdlib_module_names}
_OF_A_WANDB_RUN = ("id", "entity", "project", "name", "group", "job_type")


def patches(files: Iterable[str]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Give each library's attribute that these files assign to, by its module or class."""
    for owner_name, name in sorted({each for file in files for each in _targets(file)}):
        with suppress(AttributeError):
            top, *rest = owner_name.split(".")
            # Statically, or a lazy module would import its parts.
            owner = sys.modules.get(owner_name) or functools.reduce(
                inspect.getattr_static, rest, sys.modules.get(top)
            )
            if isinstance(owner, type) and name in vars(owner):
                yield owner, {name: vars(owner)[name]}
            elif isinstance(owner, ModuleType):
                yield owner, {name: getattr(owner, name)}


@functools.cache
def _targets(file: str) -> list[tuple[str, str]]:
    """Give what `import a.b as c; c.d.e = …` assigns to, as `("a.b.d", "e")`."""
    nodes: list[ast.AST] = []
    with suppress(SyntaxError, ValueError):
        nodes = list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
    imported = {}
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if isinstance(node, ast.ImportFrom):
                imported[alias.asname or alias.name] = (
                    f"{'.' * node.level}{node.module}.{alias.name}"
                )
            else:
                top = alias.name.partition(".")[0]
                imported[alias.asname or top] = alias.name if alias.asname else top
    found = []
    for node in nodes:
        match node:
            case ast.Attribute(owner, name, ast.Store()) | ast.Call(
                ast.Name("setattr"), [owner, ast.Constant(str() as name), _]
            ):
                first, dot, rest = ast.unparse(owner).partition(".")
                if first in imported and not f"{imported[first]}{dot}{rest}.".startswith(
                    _KEPT_ELSEWHERE
                ):
                    found.append((f"{imported[first]}{dot}{rest}", name))
    return found


def grafts(kinds: Iterable[type]) -> list[tuple[str, str, str, str]]:
    """Give what one library has put in another's models, as Liger puts its kernels.

    That is each function or class of another package's, in these classes or in their modules, as
    the owner's module and path, and its own module and name.
    """
    classes = {base for kind in kinds if issubclass(kind, Module) for base in kind.__mro__}
    owners = {(each.__module__, f"{each.__qualname__}."): each for each in classes}
    found = []
    for (module, path), owner in (
        owners | {(m, ""): sys.modules.get(m) for m, _ in owners}
    ).items():
        package = module.partition(".")[0]
        for name, value in vars(owner).items() if owner is not None else ():
            is_definition = type(value) is FunctionType or issubclass(type(value), type)
            source = str(value.__module__).partition(".")[0] if is_definition else package
            is_foreign = source != package and source not in _NO_GRAFTS
            if is_foreign and loaded(value.__module__, value.__qualname__) is value:
                found.append((module, path + name, value.__module__, value.__qualname__))
    return sorted(found)


@rebuilder
def set_grafts(reader: Reader, found: list[tuple[str, str, str, str]]) -> None:
    for module, path, source, name in found:
        holder, _, attribute = path.rpartition(".")
        owner = (
            streams.attribute_of(reader, module, holder)
            if holder
            else streams.module_named(reader, module)
        )
        settings.assign(reader, owner, {attribute: streams.attribute_of(reader, source, name)})


def sessions() -> Iterator[tuple[Call, dict[str, Any]]]:
    """Give what makes the state of Hydra and of wandb again, and the values that this holds."""
    if (singleton := loaded("hydra.core.singleton", "Singleton")) is not None:
        yield Call(set_hydra, (singleton, state := singleton.get_state())), {"<Hydra>": state}
    if (run := loaded("wandb", "run")) is not None:
        yield Call(streams.result, ("wandb", run)), {"wandb.run": run}


@rebuilder
def set_hydra(reader: Reader, singleton: Any, state: Any) -> None:
    reader.at_finish(NAMES, lambda: singleton.set_state(state))


@reducer("wandb.sdk.wandb_run.Run")
def _wandb_run(writer: Writer, run: Any) -> Recipe:
    own = {name: getattr(run, name) or None for name in _OF_A_WANDB_RUN}
    place = {"mode": run.settings.mode, "dir": run.settings.root_dir}
    return wandb_run, (own | place | {"config": dict(run.config)}, run is loaded("wandb", "run"))


@rebuilder
def wandb_run(reader: Reader, arguments: dict[str, Any], is_current: bool) -> Any:
    """Give the run that this process has, or else take it up again. One that has ended is None."""
    wandb = streams.module_named(reader, "wandb")
    if not is_current or reader.is_trial or (wandb.run and wandb.run.id == arguments["id"]):
        return wandb.run if is_current else None
    return wandb.init(**arguments, resume="allow", reinit="finish_previous")


@reducer("wandb.sdk.wandb_config.Config")
def _wandb_config(writer: Writer, config: Any) -> Recipe:
    run = loaded("wandb", "run")
    return (getattr, (run, "config")) if run and run.config is config else (dict, (dict(config),))
