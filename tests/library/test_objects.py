import itertools
import pickle
import threading

import numpy as np
import pytest
import torch
from torch import nn

import nbdist
from tests.library.support import awkward, on_ranks, refused, same


@on_ranks
def test_every_collective_for_every_root(rank, size):
    def value(n):
        expanded = torch.tensor([n]).expand(5)
        return {"tensors": awkward(n), "more": [expanded, (torch.full((70_000 * n,), n),)]}

    values = [value(r) for r in range(size)]
    same(nbdist.all_gather_object(value(rank)), values)
    for root in range(size):
        same(nbdist.broadcast_object(value(rank) if rank == root else None, root), values[root])
        same(nbdist.scatter_object(values if rank == root else None, root), values[rank])
        same(nbdist.gather_object(value(rank), root), values if rank == root else None)


@on_ranks
def test_plain_values_of_very_different_sizes(rank, size):
    values = [{"text": "é" * (r % 2) * 10_000_000, "set": {r, (r, None)}} for r in range(size)]
    assert nbdist.all_gather_object(values[rank]) == values


@on_ranks
def test_every_length_around_the_envelopes(rank, size):
    values = ["x" * length for length in (*range(980, 1000), *range(65_510, 65_540, 3))]
    values += [[torch.arange(n, dtype=torch.uint8), torch.ones(0)] for n in range(0, 250, 7)]
    values += [["x" * length, torch.tensor([5])] for length in range(600, 1000, 9)]
    kept = [nbdist.broadcast_object(value, 1) for value in values]
    assert list(map(repr, kept)) == list(map(repr, values))


@on_ranks
def test_ranks_may_mix_built_in_values_with_others(rank, size):
    kinds = [lambda r: {"n": r}, lambda r: [0.5 + r] * 500, lambda r: torch.tensor([r])]
    for first, rest in itertools.product(kinds, repeat=2):
        values = [(rest if r != 1 else first)(r) for r in range(size)]
        same(nbdist.all_gather_object(values[rank]), values)
        same(nbdist.scatter_object(values if rank == 0 else None), values[rank])
        same(nbdist.gather_object(values[rank]), values if rank == 0 else None)


@on_ranks
def test_many_small_tensors_and_one_large(rank, size):
    dtypes = [torch.uint8, torch.float64, torch.bfloat16]
    tensors = [torch.full((n % 700,), n % 100, dtype=dtypes[n % 3]) for n in range(1500)]
    tensors.append(torch.arange(5_000_000))
    received = nbdist.broadcast_object(tensors if rank == 0 else None)
    assert all(a.dtype == b.dtype and a.equal(b) for a, b in zip(received, tensors, strict=True))


@on_ranks
def test_sharing_and_types_survive(rank, size):
    sent = None
    if rank == 1:
        base = torch.arange(6.0)
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[1].weight = model[0].weight
        array = np.frombuffer(b"abc", np.uint8)
        sent = [model, base[:4], base[2:], torch.eye(2).to_sparse(), array, lambda: base.sum()]
        sent.append(sent)
    received = nbdist.broadcast_object(sent, 1)
    model, left, right, sparse, array, closure, itself = received
    assert itself is received and model[0].weight is model[1].weight
    assert type(model[0].bias) is nn.Parameter and model[0].bias.requires_grad
    left[2] = 102
    assert right[0] == 102 and closure() == 115
    same(sparse, torch.eye(2).to_sparse())
    assert array.tolist() == [97, 98, 99]
    assert received is sent if rank == 1 else array.flags.writeable


@on_ranks
def test_a_failure_is_raised_on_every_rank_and_the_group_stays_in_step(rank, size):
    class Unloadable:
        def __reduce__(self):
            return int, ("x",)

    for part, kind, verb in [
        (threading.Lock(), pickle.PicklingError, "On rank 1: Cannot send"),
        (Unloadable(), pickle.UnpicklingError, ": Cannot rebuild"),
    ]:
        obj = {"big": torch.ones(100_000), "bad": [part] if rank == 1 else []}
        with refused(kind, f"{verb} obj['bad'][0]:"):
            nbdist.broadcast_object(obj, 1)
        with refused(kind, f"{verb} obj['bad'][0]:"):
            nbdist.all_gather_object(obj)
        with refused(kind, f"{verb} obj['bad'][0]:"):
            nbdist.gather_object(obj, 0)
        with refused(kind, "['bad'][0]:"):
            nbdist.scatter_object([obj] * size, 1)
    with refused(ValueError, f"On rank 0: objs has 1 items. It must have {size}, one per rank."):
        nbdist.scatter_object([1] if rank == 0 else None)
    assert nbdist.all_gather_object(rank) == list(range(size))


@pytest.mark.huge
@on_ranks
def test_objects_over_two_gibibytes(rank, size):
    length = 2**31 + 7
    for make in (lambda: torch.ones(length, dtype=torch.uint8), lambda: b"\1" * length):
        received = nbdist.broadcast_object(make() if rank == 0 else None)
        assert len(received) == length and received[0] == received[-1] == 1
        del received


def test_a_simple_object_takes_one_call_and_any_other_still_arrives(ranks):
    def body():
        ledger, shared = torch.distributed.group.WORLD.dispatcher.ledger, [1]
        simple = [{"lr": 1}, None, {"a": shared, "b": shared}, "x" * 900, {1.5, b"y", (True,)}]
        others = ["x" * 1100, b"z" * 100_000, [shared, range(3)], {"lr": 1, "c": 1j}]
        counts = []
        for obj in (simple + others) * 2:
            before = ledger.calls
            got = nbdist.broadcast_object(obj if nbdist.get_rank() == 1 else "ignored", src=1)
            assert got == obj and type(got) is type(obj)
            counts.append(ledger.calls - before == 1)
        return counts

    assert ranks(2).call(body) == [([True] * 5 + [False] * 4) * 2] * 2
