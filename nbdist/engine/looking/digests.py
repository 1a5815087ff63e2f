"""Tells apart values whose reprs are alike only because they are shortened or rounded."""

import hashlib
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from nbdist.engine.looking.parts import SCALARS, all_scalars, summarise
from nbdist.protocol.summaries import Plain

_MOST_DEPTH = 8


def digest(value: Any) -> str:
    """Of the data in it. Other objects count only by their text, which is compared anyway."""
    found = hashlib.blake2b(digest_size=8)
    for part in summarise(list(_data(value, _MOST_DEPTH, set())), {})[0].parts.values():
        own = part.value
        found.update(repr(own.digest if isinstance(own, Plain) else own.digests).encode())
    return found.hexdigest()


def _data(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    pandas = sys.modules.get("pandas")
    if type(value) in SCALARS or isinstance(value, Tensor | np.ndarray):
        yield value
    elif pandas and isinstance(value, pandas.DataFrame | pandas.Series | pandas.Index):
        yield pandas.util.hash_pandas_object(value).to_numpy().view(np.int64)
    elif depth and isinstance(value, dict | list | tuple | deque) and id(value) not in seen:
        items = list(value.values() if isinstance(value, dict) else value)
        if all_scalars(items):
            yield items
        else:
            for item in items:
                yield from _data(item, depth - 1, seen | {id(value)})
