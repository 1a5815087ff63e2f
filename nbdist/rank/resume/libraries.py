"""Keeps what a program has done to its libraries, which importing them again would not redo."""

import ast
import functools
import inspect
import linecache
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

from nbdist.rank.resume import streams
from nbdist.rank.resume.recipes import Recipe, loaded, rebuilder, reducer
from nbdist.rank.resume.streams import NAMES, Call, Reader, Writer

OF_ONE_PROCESS = (b"WANDB_SERVICE",)  # Variables that name what dies with a rank.
_KEPT_ELSEWHERE = ("sys.", "torch.backends.", "nbdist.")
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
