"""Finds asynchronous results that are used before their wait, without watching any tensor."""

import ast
import builtins
import linecache
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType

from torch.optim import Optimizer

from nbdist.frames import site_of
from nbdist.group.calls import Call
from nbdist.group.ledger import Ledger
from nbdist.group.records import Record
from nbdist.protocol.mistakes import EarlyRead
from nbdist.rank.mistakes import source
from nbdist.rank.repeats.sampling import is_plain

_WRITE_FIRST_ARGUMENT = {
    "all_reduce", "broadcast", "reduce", "irecv", "all_gather_into_tensor", "all_gather_single",
    "reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single", "all_to_all_single",
    "all_gather", "all_to_all", "scatter",
}  # fmt: skip
_READERS = {
    "item", "tolist", "clone", "sum", "mean", "max", "min", "norm", "abs", "square", "sqrt", "div",
    "div_", "mul", "mul_", "add", "add_", "sub", "sub_", "argmax", "cat", "stack", "allclose",
}  # fmt: skip
_WAITING = r"wait|sync|barrier|is_completed|future|\bdist\b|distributed|^(next|map|list)$"
_JUMPS = (
    ast.Yield, ast.Await, ast.Lambda, ast.IfExp, ast.BoolOp, ast.Return, ast.Break, ast.Continue,
)  # fmt: skip
_HARMLESS = _READERS | {"sleep", "time", "perf_counter", "ones", "zeros", "randn"}


class Unawaited:
    """Follows a step's asynchronous calls, to see whether its optimiser reads one's result."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._calls: list[tuple[Record, int, int]] = []  # With its storage, and the device's waits.

    def note_call(self, call: Call, record: Record) -> None:
        output = call.outputs[0].detach() if call.outputs else None
        storage = output.untyped_storage().data_ptr() if is_plain(output) else 0  # type: ignore
        self._calls.append((record, storage, self._ledger.device_waits))

    def before_step(self, optimizer: Optimizer) -> EarlyRead | None:
        calls, self._calls, covered = self._calls, [], set()
        if calls and calls[-1][0].ticket != self._ledger.calls:  # Later ones went unseen.
            return None
        for record, storage, waits in reversed(calls):
            if record.awaited_ticket or record.polled or record.has_future:
                covered.add(record.log.name)  # A group's calls complete in order.
            elif record.log.name not in covered and waits == self._ledger.device_waits:
                held = (p.grad for group in optimizer.param_groups for p in group["params"])
                if any(is_plain(g) and g.untyped_storage().data_ptr() == storage for g in held):
                    started = site_of(record.code, record.line) if record.code else None
                    return EarlyRead(record.signature.name, "", "", started, source.here())
        return None


def in_source(records: Iterable[Record], rank: int) -> Iterator[EarlyRead]:
    """Read the statements that follow each of these calls. A broadcast's root may use its own."""
    for (code, line), record in {(r.code, r.line): r for r in records}.items():
        is_source = record.signature.name == "broadcast" and record.signature.root == rank
        if code is not None and not is_source and (found := _early_read(code, line)):
            yield found


def _early_read(code: CodeType, line: int) -> EarlyRead | None:
    text = "".join(linecache.getlines(code.co_filename))
    if found := ("async_op" in text or "irecv" in text) and _early_reads(text).get(line):
        name, result, handle, use = found
        return EarlyRead(name, result, handle, site_of(code, line), site_of(code, use))
    return None


@lru_cache(maxsize=16)
def _early_reads(text: str) -> dict[int, tuple[str, str, str, int]]:
    """Map the line of each such call to its name, its result, its handle and the line of use."""
    found = {}
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(text)):
            for block in (getattr(node, part, None) for part in ("body", "orelse")):
                for at, statement in enumerate(block if isinstance(block, list) else ()):
                    call, handle = _asynchronous(statement)
                    if call and (use := _first_use(call.args[0], handle, block[at + 1 :])):  # type: ignore
                        found[call.lineno] = _name(call), ast.unparse(call.args[0]), handle, use
    return found


def _asynchronous(statement: ast.stmt) -> tuple[ast.Call | None, str]:
    """Give the call that a statement starts and does not wait for, and its handle's name."""
    match statement:
        case ast.Assign([ast.Name(handle)], ast.Call() as call):
            pass
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"), [ast.Call() as call])):
            handle = f"{name}[-1]"
        case ast.Expr(ast.Call() as call):
            handle = ""
        case _:
            return None, ""
    flags = [ast.unparse(each) for each in call.keywords]
    starts = _name(call) == "irecv" or "async_op=True" in flags
    return call if starts and call.args and _name(call) in _WRITE_FIRST_ARGUMENT else None, handle


def _first_use(result: ast.expr, handle: str, rest: list[ast.stmt]) -> int | None:
    """Give the first line that surely reads the result, unless one before it might wait."""
    wanted, own = ast.unparse(result), handle.partition("[")[0]
    names = {node.id for node in ast.walk(result) if isinstance(node, ast.Name)}
    # Whoever waits further down does not count on a function in between to do it.
    mentions = (text for text in map(ast.unparse, rest) if re.search(rf"\b{own}\b", text))
    waits_later = next(mentions, "") == f"{handle}.wait()"
    for statement in rest:
        nodes = list(ast.walk(statement))
        if any(_may_wait(node, own, waits_later) for node in nodes):
            return None
        is_simple = isinstance(statement, ast.Assign | ast.AugAssign | ast.Expr | ast.Assert)
        operands = (each for node in nodes if is_simple for each in _operands(node))
        if wanted in map(ast.unparse, operands):
            return statement.lineno
        stored = (n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Store))
        if any(ast.unparse(each) in (wanted, *names) for each in stored):
            return None
    return None


def _may_wait(node: ast.AST, handle: str, trusts_calls: bool) -> bool:
    """Say whether it might wait for the call, or keep what follows from running."""
    match node:
        case ast.Call(ast.Attribute(_, "append")):
            return False
        case ast.Call(function, arguments):
            if re.search(_WAITING, ast.unparse(function)) or handle in map(ast.unparse, arguments):
                return True
            is_builtin = isinstance(function, ast.Name) and hasattr(builtins, function.id)
            return not (trusts_calls or is_builtin or _name(node) in _HARMLESS)
    return isinstance(node, _JUMPS)


def _operands(node: ast.AST) -> Iterator[ast.expr]:
    """Give the expressions whose values this node reads. An index of one counts as that one."""
    match node:
        case ast.BinOp(left, _, right) | ast.AugAssign(left, _, right):
            operands = [left, right]
        case ast.UnaryOp(_, value) | ast.FormattedValue(value):
            operands = [value]
        case ast.Compare(left, [ast.Eq() | ast.Lt() | ast.Gt() | ast.LtE() | ast.GtE()], rights):
            operands = [left, *rights]
        case ast.Call(ast.Attribute(value, name), arguments) if name in _READERS:
            operands = [value, *arguments]
        case ast.Call(ast.Name("print" | "float" | "int" | "sum"), arguments):
            operands = arguments
        case ast.Call(ast.Attribute(ast.Name("F")), arguments):
            operands = arguments
        case _:
            operands = []
    for operand in operands:
        yield operand
        if isinstance(operand, ast.Subscript):
            yield operand.value


def _name(call: ast.Call) -> str:
    return getattr(call.func, "attr", "") or getattr(call.func, "id", "")
