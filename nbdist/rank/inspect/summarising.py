"""Summarises each leaf of a value, for the client to compare with the other ranks'."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from nbdist.protocol.summaries import Part, Path, Summary, TensorSummary
from nbdist.rank import tracebacks
from nbdist.rank.inspect import sketching
from nbdist.rank.inspect.scanning import Scanner
from nbdist.rank.state import leaves, plain, shards, tensors
from nbdist.serialization.sharded import is_dtensor


def summarise(value: Any, namespace: Mapping[str, Any]) -> tuple[Summary, dict[Path, Tensor]]:
    """Gives a value's summary, and the tensors that were read, by their paths."""
    found, complete = leaves.of(value, namespace)
    scanner, parts, read = Scanner(), {}, {}
    with torch.no_grad():
        for path, role, leaf, by_design, details in found:
            if isinstance(leaf, Tensor):
                summary, read[path] = _tensor(leaf, scanner, alone=not path)
                parts[path] = Part(role, summary, by_design, details)
            else:
                parts[path] = Part(role, leaf, by_design, details)
    return Summary(type(value).__name__, parts, complete), read


def _tensor(tensor: Tensor, scanner: Scanner, alone: bool) -> tuple[TensorSummary, Tensor]:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if nn.parameter.is_lazy(tensor):
        return TensorSummary((), dtype, str(tensor.device), 0, unread="is not initialised"), tensor
    local = tensors.local(tensor)
    shape = tuple(local.shape)
    summary = TensorSummary(shape, dtype, str(local.device), local.numel() * local.element_size())
    if is_dtensor(tensor):
        summary = summary._replace(sharding=shards.sharding(tensor, shape))
    try:
        if why := tensors.why_empty(local):
            return summary._replace(nbytes=0, unread=why), local
        local = tensors.dense(local)
        statistics, digests = scanner.scan(local)
        sketch = sketching.sketch(local, statistics, with_picture=alone)
    except Exception as error:
        why = plain.short(tracebacks.failure(error).summary)
        return summary._replace(unread=f"could not be read: {why}"), local
    return summary._replace(statistics=statistics, digests=digests, sketch=sketch), local
