"""Describes values that their text says all about, in a way that is equal in every process."""

import cmath
import datetime
import decimal
import enum
import fractions
import functools
import pathlib
import re
import uuid
from collections import deque
from types import CodeType, EllipsisType, ModuleType, NotImplementedType
from typing import Any

import numpy as np
import torch

from nbdist.protocol.summaries import Plain
from nbdist.rank import tracebacks
from nbdist.rank.state import digests
from nbdist.serialization.references import SCALARS

COLLECTIONS = frozenset({list, tuple, deque, set, frozenset, dict})
_BY_REPR = (
    datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, fractions.Fraction,
    pathlib.PurePath, uuid.UUID, range, bytearray, EllipsisType, NotImplementedType,
    np.number, np.bool_, np.character, np.datetime64, np.dtype,
    torch.Size, torch.dtype, torch.layout, torch.qscheme, torch.memory_format,
)  # fmt: skip
_MAX_TEXT = 120
_MAX_DEPTH = 8
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


class NotPlain(Exception):
    """The value holds something that its text would not describe."""


def describe(value: Any, depth: int = _MAX_DEPTH) -> Plain:
    """Describes a plain value, or up to `depth` levels of collections of them. Raises NotPlain."""
    text = spell(value, depth)
    found = of_text(text)
    if ("nan" in text or "inf" in text) and not _is_finite(value):
        return found._replace(finite=False)
    return found


def of_text(text: str) -> Plain:
    """Describes whatever `text` stands for."""
    return _of_short_text(text) if len(text) <= _MAX_TEXT else _of_short_text.__wrapped__(text)


@functools.lru_cache(maxsize=1024)  # A model's layers say much the same.
def _of_short_text(text: str) -> Plain:
    return Plain(short(text), digests.of_text(text))


def spell(value: Any, depth: int = _MAX_DEPTH) -> str:
    """Writes a value in full, without addresses, and with sets and dicts in sorted order."""
    kind = type(value)
    if kind in SCALARS:
        return repr(value)
    if kind in COLLECTIONS:
        if not value or (kind in (list, tuple, deque) and SCALARS.issuperset(map(type, value))):
            return repr(value)
        if depth:
            return _spell_collection(value, depth - 1)
    elif issubclass(kind, _BY_REPR):
        return _ADDRESS.sub("", repr(value))
    elif issubclass(kind, enum.Enum):
        return f"{kind.__name__}.{value.name or value.value}"
    elif issubclass(kind, type):
        return f"{value.__module__}.{value.__qualname__}"
    elif issubclass(kind, ModuleType):
        return f"<module {value.__name__}>"
    elif kind is CodeType:
        return spell((value.co_code, value.co_names, value.co_consts))
    raise NotPlain


def _spell_collection(value: Any, depth: int) -> str:
    if type(value) is dict:
        pairs = (f"{spell(key, depth)}: {spell(item, depth)}" for key, item in value.items())
        return f"{{{', '.join(sorted(pairs))}}}"
    words = [spell(item, depth) for item in value]
    if type(value) in (set, frozenset):
        return f"{{{', '.join(sorted(words))}}}"
    inner = ", ".join(words)
    if type(value) is deque:
        return f"deque([{inner}], maxlen={value.maxlen})"
    return f"[{inner}]" if type(value) is list else f"({inner})"


def _is_finite(value: Any) -> bool:
    if type(value) in COLLECTIONS:
        return all(map(_is_finite, value.values() if type(value) is dict else value))
    return not isinstance(value, float | complex | np.inexact) or cmath.isfinite(value)


def short(text: str) -> str:
    """Fits a text on one short line."""
    cut = text if len(text) <= _MAX_TEXT else f"{text[: _MAX_TEXT - 21]}…{text[-20:]}"
    return tracebacks.escaped(re.sub(r"\s*\n\s*", " ", cut))
