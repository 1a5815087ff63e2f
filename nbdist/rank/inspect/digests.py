"""Tells apart values whose reprs are alike only because they are shortened or rounded."""

import functools
import hashlib
import sys
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbdist import probes
from nbdist.group.torch_internals import not_compiled
from nbdist.protocol.summaries import Plain
from nbdist.rank.inspect.parts import SCALARS, all_scalars, summarise

_MAX_DEPTH = 8
_MAX_REPRS = 32
CUT = "..."


class ShortenedReprs:
    """Remembers the tensors behind the latest reprs, in case those are printed. Any thread may."""

    def __init__(self) -> None:
        self._recent: deque[tuple[str, weakref.ref[Tensor]]] = deque(maxlen=_MAX_REPRS)

    def watch(self) -> None:
        probes.SHORTENED_REPRS.run(self._watch)

    def _watch(self) -> None:
        describe = torch._tensor_str._str

        @not_compiled
        def describe_and_remember(tensor: Tensor, **settings: Any) -> str:
            text = describe(tensor, **settings)
            if CUT in text and type(tensor) in (Tensor, torch.nn.Parameter):
                self._recent.append((text, weakref.ref(tensor)))
            return text

        vars(torch._tensor_str)["_str"] = functools.wraps(describe)(describe_and_remember)

    def digest(self, printed: str) -> str:
        """Of the tensors that this text shortens, if there are any."""
        with suppress(Exception):  # The text alone is compared then.
            recent = [self._recent.popleft() for _ in range(len(self._recent))]
            tensors = [tensor() for text, tensor in recent if text in printed]
            if tensors and all(tensor is not None for tensor in tensors):
                return digest(tensors)
        return ""


def digest(value: Any) -> str:
    """Of the data in it. Other objects count only by their text, which is compared anyway."""
    found = hashlib.blake2b(digest_size=8)
    for part in summarise(list(_data(value, _MAX_DEPTH, set())), {})[0].parts.values():
        own = part.value
        found.update(repr(own.digest if isinstance(own, Plain) else own.digests).encode())
    return found.hexdigest()


def _data(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    pandas = sys.modules.get("pandas")
    if type(value) in SCALARS or isinstance(value, Tensor | np.ndarray):
        yield value
    elif pandas and isinstance(value, pandas.DataFrame | pandas.Series | pandas.Index):
        yield pandas.util.hash_pandas_object(value).to_numpy().view(np.int64)
    elif depth and (isinstance(value, SimpleNamespace) or is_dataclass(type(value))):
        yield from _data(getattr(value, "__dict__", None), depth - 1, seen)
    elif depth and isinstance(value, dict | list | tuple | deque) and id(value) not in seen:
        items = list(value.values() if isinstance(value, dict) else value)
        if all_scalars(items):
            yield items
        else:
            for item in items:
                yield from _data(item, depth - 1, seen | {id(value)})
