"""Tells apart values whose reprs are alike only because they are shortened or rounded."""

import functools
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from nbdist import probes
from nbdist.group.torch_internals import not_compiled
from nbdist.rank.state import leaves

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
        """Digests the tensors that this text shortens, if there are any."""
        with suppress(Exception):  # The text alone is compared then.
            recent = [self._recent.popleft() for _ in range(len(self._recent))]
            tensors = [tensor() for text, tensor in recent if text in printed]
            if tensors and all(tensor is not None for tensor in tensors):
                return digest(tensors)
        return ""


def digest(value: Any) -> str:
    """Digests the data in a value. Other objects count by their text, which is compared anyway."""
    return f"{leaves.digest_of_data(value):016x}"
