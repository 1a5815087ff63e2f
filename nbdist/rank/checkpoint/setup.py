"""A rank's part in set-up cells: what each one makes, and clearing that away before a replay."""

import ast
import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from nbdist.group import torch_internals
from nbdist.group.world import World
from nbdist.protocol.checkpoints import Flow, MakeWay
from nbdist.rank.checkpoint.manager import CheckpointManager
from nbdist.rank.ipython.shell import RankShell

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class SetUp:
    """Notes what a set-up cell makes, and clears that away before a replay. Main thread only."""

    def __init__(self, shell: RankShell, world: World | None, manager: CheckpointManager) -> None:
        self._shell, self._manager = shell, manager
        self._groups: Callable[[], dict[str, Any]] = world.every_group if world else dict

    def examine(self, code: str) -> Flow:
        flow = Flow()
        with suppress(SyntaxError):  # Running the cell says so.
            _follow(ast.parse(self._shell.transform_cell(code)), flow)
        return flow

    @contextmanager
    def cell(self, code: str) -> Iterator[Flow]:
        flow, before = self.examine(code), set(self._groups())
        yield flow
        flow.groups = self._groups().keys() - before
        self._manager.adopt(flow.binds)

    def make_way(self, order: MakeWay) -> None:
        """Free the old model before the new one is built, since a GPU may not hold both."""
        dropped = [self._shell.user_ns.pop(name, None) is not None for name in order.names]
        for group in reversed([g for name, g in self._groups().items() if name in order.groups]):
            torch.distributed.destroy_process_group(group)
        if order.groups and "torch.distributed.tensor" in sys.modules:
            torch_internals.forget_meshes()
        if any(dropped):
            gc.collect()
        self._manager.bind_missing_values()


def _follow(node: ast.AST, flow: Flow) -> None:
    """Note names in the order of evaluation, but not imports, which any cell may repeat."""
    children = list(ast.iter_child_nodes(node))
    match node:
        case ast.Name(name, ast.Store()):
            flow.binds.add(name)
        case ast.Name(name) if name not in flow.binds:
            flow.needs.add(name)
        case ast.AugAssign(ast.Name(name)) if name not in flow.binds:
            flow.needs.add(name)
        case ast.Assign() | ast.AnnAssign() | ast.NamedExpr() if node.value is not None:
            children.insert(0, node.value)
        case ast.For() | ast.AsyncFor():
            children.insert(0, node.iter)
        case _ if isinstance(node, _SCOPES):
            flow.binds.add(node.name)
            return
        case _ if isinstance(node, _COMPREHENSIONS):
            own = Flow(set(flow.binds))
            for child in [*node.generators, *children]:
                _follow(child, own)
            flow.needs |= own.needs
            return
    for child in dict.fromkeys(children):
        _follow(child, flow)
