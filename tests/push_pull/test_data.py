import collections
import gc
import os
import pickle
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from nbdist.serialization import pipes
from nbdist.serialization.payload import pack, unpack


def round_trip(obj, nearby=0, **options):
    with pack(obj, nearby=nearby) as packed:
        payload = pickle.loads(pickle.dumps(packed.payload))
        return unpack(payload, [bytes(frame) for frame in packed.frames], **options)


def size_of(obj):
    return pack(obj).payload.nbytes


def storage(tensor):
    return tensor.untyped_storage().data_ptr()


DENSE = {
    "empty": torch.empty(0, 3),
    "scalar": torch.tensor(2.5),
    "transposed": torch.arange(6.0).view(2, 3).T,
    "expanded": torch.arange(3).expand(4, 3),
    "channels last": torch.arange(120.0).view(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "bool": torch.tensor([True, False, True]),
    "bfloat16": torch.arange(5, dtype=torch.bfloat16),
    "complex": torch.tensor([1 + 2j, 3 - 1j]),
    "windows": torch.arange(10).unfold(0, 4, 2),
    "large": torch.arange(5_000_000.0),
}


@pytest.mark.parametrize("nearby", [0, 1])
@pytest.mark.parametrize("name", DENSE)
def test_dense_tensors_keep_values_and_strides(name, nearby):
    result = round_trip(DENSE[name], nearby)
    torch.testing.assert_close(result, DENSE[name], rtol=0, atol=0, check_stride=True)


def test_lazy_conjugates_and_negatives_keep_their_values():
    conjugate = torch.tensor([1 + 2j, 3 - 1j]).conj()
    assert [t.tolist() for t in round_trip([conjugate, conjugate.imag])] == [
        [1 - 2j, 3 + 1j],
        [-2, 1],
    ]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_sparse_tensors(layout):
    blocksize = (2, 2) if layout.startswith("b") else None
    sparse = torch.eye(4).to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=blocksize)
    result = round_trip(sparse.requires_grad_())
    assert result.layout == sparse.layout and result.requires_grad
    assert torch.equal(result.detach().to_dense(), torch.eye(4))


def test_an_uncoalesced_tensor_stays_so():
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (3,), check_invariants=True)
    result = round_trip(sparse)
    assert not result.is_coalesced() and result.to_dense().tolist() == [0, 5, 0]


@pytest.mark.filterwarnings("ignore")
def test_tensors_that_torch_takes_apart_itself():
    quantized = torch.quantize_per_tensor(torch.tensor([1.0, 2.0]), 0.5, 0, torch.qint8)
    nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])
    result = round_trip([quantized, nested, torch.empty(3, device="meta"), nn.LazyLinear(2)])
    assert result[0].dequantize().tolist() == [1, 2]
    assert [t.tolist() for t in result[1].unbind()] == [[1], [1, 1]]
    assert result[2].is_meta and result[3](torch.ones(5)).shape == (2,)


def test_types_attributes_and_requires_grad_survive():
    class Tagged(torch.Tensor):
        pass

    frozen = nn.Parameter(torch.ones(2), requires_grad=False)
    frozen.note = {"self": frozen}
    computed = torch.ones(2, requires_grad=True) * 2
    a, b, c = round_trip([frozen, computed, torch.ones(2).as_subclass(Tagged)])
    assert type(a) is nn.Parameter and not a.requires_grad and a.note["self"] is a
    assert b.requires_grad and b.is_leaf and b.tolist() == [2, 2]
    assert type(c) is Tagged and c.tolist() == [1, 1]


def test_tied_weights_stay_tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    copy, state = round_trip((model, model.state_dict()))
    assert copy[0].weight is copy[1].weight
    assert storage(state["0.weight"]) == storage(state["1.weight"]) == storage(copy[0].weight)


def test_containers_and_cycles():
    loop = [collections.OrderedDict(a={1, 2}), ("text", b"x" * 100_000, bytearray(200_000))]
    loop.append(loop)
    result = round_trip(loop)
    assert result[:2] == loop[:2] and result[2] is result


def test_only_slices_travel():
    huge = torch.arange(4_000_000.0).view(2000, 2000)
    for slices in [
        [huge[5, :10]],
        [huge[:, 7]],
        [huge[0], huge[-1]],
        [huge[:, 0], huge[:, 1], huge[:, 1]],
        [huge[:1].expand(2000, 2000)],
    ]:
        assert size_of(slices) < 20_000
        torch.testing.assert_close(round_trip(slices), slices)


@st.composite
def views(draw):
    dtype = draw(st.sampled_from([torch.uint8, torch.int16, torch.int64]))
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    strides = [draw(st.sampled_from([0, 1, 2, 3, 1000])) for _ in shape]
    return dtype, shape, strides, draw(st.sampled_from([0, 1, 2, 5, 1000, 2001]))


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(views(), min_size=1, max_size=4))
def test_a_write_through_one_view_shows_in_the_same_others(geometries):
    memory = (torch.arange(80_000) % 251).to(torch.uint8)
    sent = [memory.view(dtype).as_strided(*geometry) for dtype, *geometry in geometries]
    received = round_trip(sent)
    torch.testing.assert_close(received, sent)
    for ours, theirs in zip(sent, received, strict=True):
        if ours.numel():
            ours[(0,) * ours.dim()] = theirs[(0,) * ours.dim()] = 255
            torch.testing.assert_close(received, sent)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6).reshape(2, 3).T,
        np.arange(10.0)[::3],
        np.frombuffer(b"read-only", np.uint8),
        np.broadcast_to(np.arange(2), (3, 2)),
        np.array(3.5),
        np.empty((0, 2)),
        np.array(["2020-01-01"], "datetime64[D]"),
        np.array([(1, "a")], [("n", ">i4"), ("s", "U3")]),
        np.array([{"a": 1}, None]),
    ],
    ids=lambda array: f"{array.dtype.kind}{array.shape}",
)
def test_arrays_arrive_writable(array):
    result = round_trip(array)
    np.testing.assert_array_equal(result, array, strict=True)
    assert result.flags.writeable and not np.shares_memory(result, array)


def test_both_sides_can_still_resize_their_tensors():
    sent = torch.ones(100_000)
    assert round_trip(sent).untyped_storage().resizable() and sent.untyped_storage().resizable()


def test_nothing_is_kept_even_without_the_cycle_collector():
    gc.disable()
    try:
        sent = torch.ones(1_000_000)
        received = round_trip(sent, nearby=1)
        references = [weakref.ref(sent), weakref.ref(received)]
        del sent, received
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_a_pipe_is_readable_from_another_process_until_closed():
    code = (
        "import pickle, sys; from nbdist.serialization.payload import unpack;"
        "print(unpack(pickle.load(sys.stdin.buffer), []).sum(), 'torch' in sys.modules)"
    )
    with pack(np.ones(1_000_000), nearby=1) as packed:
        assert packed.frames == []
        output = subprocess.check_output(
            [sys.executable, "-c", code], input=pickle.dumps(packed.payload), timeout=60
        )
    assert output.split() == [b"1000000.0", b"False"]
    with pack(np.zeros(1_000_000), nearby=1), pytest.raises(FileNotFoundError, match="again"):
        unpack(packed.payload, [])


def test_a_receiver_that_never_reads_holds_up_nobody():
    before = len(os.listdir("/proc/self/fd")), threading.active_count()
    with pack(np.arange(1_000_000), nearby=3) as packed:
        for receiver in (2, 1):
            assert np.array_equal(unpack(packed.payload_for(receiver), []), np.arange(1_000_000))
    assert (len(os.listdir("/proc/self/fd")), threading.active_count()) == before


@pytest.mark.parametrize("share", [0.1, 1])
def test_a_receiver_hears_when_the_sender_gives_up(share):
    def give_up(done, total):
        if done >= share * total:
            packed.close()

    packed = pack(np.ones(10_000_000), nearby=1)
    with packed, pytest.raises(FileNotFoundError, match="again"):
        unpack(packed.payload, [], progress=give_up)


def test_a_pipe_is_written_where_pages_cannot_be_lent(monkeypatch):
    monkeypatch.setattr(pipes._libc, "vmsplice", lambda *_: -1)
    assert np.array_equal(round_trip(np.arange(1_000_000), nearby=1), np.arange(1_000_000))


def test_frames_take_over_where_there_is_no_way_to_a_pipe(monkeypatch):
    monkeypatch.setattr(os, "getpid", lambda: 0)
    with pack(np.ones(1_000_000), nearby=1) as packed:
        assert packed.payload.address is None
        assert unpack(packed.payload, packed.frames).sum() == 1_000_000


def test_progress_rises_to_the_total():
    sent, received = [], []
    with pack(torch.ones(10_000_000), nearby=1, progress=lambda *n: sent.append(n)) as packed:
        unpack(packed.payload, [], progress=lambda *n: received.append(n))
    total = packed.payload.nbytes
    for steps in (sent, received):
        assert steps == sorted(set(steps)) and len(steps) == 4
        assert (steps[0], steps[-1]) == ((0, total), (total, total))


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


class BadState(Holder):
    def __setstate__(self, state):
        raise KeyError("old format")


def test_a_pickling_error_names_the_part():
    lock = threading.Lock()
    model = nn.Sequential(nn.Linear(1, 1))
    model[0].log = (line for line in "ab")
    cycle = Holder(a=[])
    cycle.a += [cycle, lock]
    for obj, path in [
        ({"a": [0, 1, Holder(lock=lock)]}, "obj['a'][2].lock"),
        (model, "obj[0].log"),
        (cycle, "obj.a[1]"),
        ([lambda: lock], "obj[0].<closure>.lock"),
        (lock, "obj"),
    ]:
        with pytest.raises(pickle.PicklingError) as caught:
            pack(obj)
        assert f"Cannot send {path}: TypeError" in str(caught.value)
    with pytest.raises(pickle.PicklingError, match=r"Cannot send model\[0\].log:"):
        pack({"n": 1, "model": model}, name="")


def test_an_unpickling_error_names_the_part():
    for obj, start in [
        ({"a": [torch.ones(1), Holder(b=Unloadable())]}, "obj['a'][1].b: ValueError"),
        ((1, BadState(x=1)), "obj[1]: KeyError"),
    ]:
        with pytest.raises(pickle.UnpicklingError) as caught:
            round_trip(obj)
        assert f"Cannot rebuild {start}" in str(caught.value)


def test_a_module_that_the_receiver_lacks_is_named(tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("class Thing: pass")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        packed = pack({"a": [1, __import__("only_here").Thing()]})
    del sys.modules["only_here"]
    with pytest.raises(pickle.UnpicklingError, match=r"obj\['a'\]\[1\]: .*'only_here'"):
        unpack(packed.payload, packed.frames)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_tensors_land_on_the_device_asked_for():
    sent = {"gpu": torch.arange(6.0, device="cuda").view(2, 3).T, "cpu": torch.ones(1)}
    assert round_trip(sent)["gpu"].is_cpu
    torch.testing.assert_close(round_trip(sent, device=torch.device("cuda", 0)), sent)
