"""What the native transports promise besides right values: checks, matching, aborts."""

import signal
import threading
import time

import pytest
import torch

from nbdist.group.calls import ANY_SOURCE
from nbdist.group.transports.base import Aborted, CallsDiffer
from tests.transports.threads import OPENERS, issue, members, recv, run, send, together


@pytest.fixture(params=["native", "emulated-gpu", "staged"])
def trio(request):
    with members(3, OPENERS[request.param]) as transports:
        yield transports


def assert_in_step(transports):
    tensors = [torch.ones(3) for _ in transports]
    together(len(transports), lambda r: run(transports[r], "all_reduce", [tensors[r]], op="sum"))
    assert [tensor.tolist() for tensor in tensors] == [[len(transports)] * 3] * len(transports)


def completes_unawaited(pending):
    finished = threading.Event()
    future = pending.future(None)
    future.add_done_callback(lambda _: finished.set())
    return finished.wait(30) and pending.done()


@pytest.mark.parametrize(
    ("name", "tensor", "options"),
    [
        ("broadcast", torch.ones(4), {"root": 0}),
        ("all_reduce", torch.ones(2**20), {"op": "sum"}),
        ("all_reduce", torch.ones(4, dtype=torch.int32), {"op": "sum"}),
        ("all_reduce", torch.ones(4), {"op": "max"}),
        ("all_reduce", torch.ones(4).to_sparse(), {"op": "sum"}),
    ],
    ids=["name", "shape", "dtype", "op", "layout"],
)
def test_a_different_call_is_refused_everywhere_with_nothing_written(trio, name, tensor, options):
    tensors = [torch.ones(4), torch.ones(4), tensor.clone()]

    def call(rank):
        if rank == 2:
            run(trio[rank], name, [tensors[rank]], **options)
        else:
            run(trio[rank], "all_reduce", [tensors[rank]], op="sum")

    errors = together(3, call)
    assert [(type(error), error.peer) for error in errors] == [(CallsDiffer, p) for p in (2, 2, 0)]
    assert all((each.to_dense() == 1).all() for each in tensors)
    assert_in_step(trio)


def test_splits_that_two_ranks_disagree_on_are_refused_by_the_third_too(trio):
    expected = [(1, 1, 1), (1, 1, 1), (1, 2, 1)]
    outputs = [torch.zeros(sum(each)) for each in expected]

    def call(rank):
        splits = (1, 1, 1), expected[rank]
        run(trio[rank], "all_to_all_single", [torch.ones(3)], [outputs[rank]], splits=splits)

    errors = together(3, call)
    assert [(type(error), error.peer) for error in errors] == [(CallsDiffer, p) for p in (2, 2, 1)]
    assert not any(output.any() for output in outputs)
    assert_in_step(trio)


def test_an_uneven_all_to_all_may_overwrite_its_input():
    sizes = [(1, 3000), (3000, 1)], [(1, 3000), (3000, 1)]
    tensors = [torch.arange(3001.0), -torch.arange(3001.0)]
    expected = (
        torch.cat([tensors[0][:1], tensors[1][:3000]]),
        torch.cat([tensors[0][1:], tensors[1][3000:]]),
    )
    with members(2, OPENERS["small-buffers"]) as pair:
        together(
            2,
            lambda r: run(
                pair[r], "all_to_all_single", [tensors[r]], splits=(sizes[0][r], sizes[1][r])
            ),
        )
    assert all(map(torch.equal, tensors, expected))


def test_asynchronous_calls_return_at_once_and_complete_in_order_unawaited(trio):
    tensors = [torch.tensor([rank + 1.0]) for rank in range(3)]

    def start(rank):
        issue(trio[rank], "all_reduce", [tensors[rank]], op="max")
        return issue(trio[rank], "all_reduce", [tensors[rank]], op="sum")

    first = start(0)
    with pytest.raises(TimeoutError):
        first.wait(0.01)
    assert all(completes_unawaited(pending) for pending in [first, start(1), start(2)])
    assert tensors == [9, 9, 9]


def test_transfers_match_by_source_and_tag_in_order(trio):
    numbers = range(100)  # More than a pipe holds.
    sends = [send(trio[s], torch.tensor(1000 * s + n), 0, n % 3) for n in numbers for s in (1, 2)]
    for source, tag in [(2, 2), (1, 1), (1, 0), (2, 0), (1, 2), (2, 1)]:
        for number in numbers[tag::3]:
            tensor = torch.tensor(-1)
            recv(trio[0], tensor, source, tag).wait()
            assert tensor == 1000 * source + number
    assert all(completes_unawaited(pending) for pending in sends)


def test_a_receive_from_any_source_names_its_sender(trio):
    for sender in (2, 1, 0):
        tensor = torch.zeros(300, 700).T
        pending = recv(trio[0], tensor, ANY_SOURCE)
        send(trio[sender], torch.arange(210000.0) + sender, 0).wait()
        assert completes_unawaited(pending) and pending.source == sender
        assert torch.equal(tensor.flatten(), torch.arange(210000.0) + sender)


@pytest.mark.parametrize("count", [0, 1])
def test_a_send_waits_for_its_receiver(trio, count):
    pending = send(trio[0], torch.ones(count), 1, tag=5)
    recv(trio[1], torch.ones(count), 0, tag=6)
    assert_in_step(trio)
    with pytest.raises(TimeoutError):
        pending.wait(0.05)
    recv(trio[1], torch.ones(count), 0, tag=5).wait()
    pending.wait()


def test_a_transfer_that_differs_is_refused_on_both_sides(trio):
    tensor = torch.zeros(4, dtype=torch.int32)
    for pending, peer in [
        (send(trio[0], torch.ones(4), 2), 2),
        (recv(trio[2], tensor, ANY_SOURCE), 0),
    ]:
        with pytest.raises(CallsDiffer) as raised:
            pending.wait()
        assert raised.value.peer == peer
    assert not tensor.any()


WAITS = {
    "blocking": lambda transport: run(transport, "barrier"),
    "queued": lambda transport: [issue(transport, "barrier") for _ in range(3)][-1].wait(),
    "send": lambda transport: send(transport, torch.ones(1), 1).wait(),
    "recv": lambda transport: recv(transport, torch.ones(1), ANY_SOURCE).wait(),
}
every_wait = pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)


@every_wait
@pytest.mark.parametrize("ending", ["abort", "close"])
def test_an_abort_ends_every_wait_now_and_later(trio, wait, ending):
    timer = threading.Timer(0.02, getattr(trio[0], ending))
    timer.start()
    for _ in range(2):
        with pytest.raises(Aborted):
            wait(trio[0])
    timer.join()


def test_an_abort_fails_the_futures_that_nobody_waits_for(trio):
    pendings = [issue(trio[0], "barrier"), send(trio[0], torch.ones(1), 1)]
    trio[0].abort()
    for pending in pendings:
        assert completes_unawaited(pending) and isinstance(pending.error, Aborted)


@pytest.mark.parametrize("wait", ["blocking", "send", "recv"])
def test_a_groups_time_limit_ends_a_wait(wait):
    with members(2, timeout=0.1) as pair:
        began = time.monotonic()
        with pytest.raises(TimeoutError):
            WAITS[wait](pair[0])
        assert time.monotonic() - began >= 0.1
        with pytest.raises(Aborted):
            run(pair[0], "barrier")


@every_wait
def test_a_signal_handler_runs_during_a_wait(wait):
    class Interrupt(BaseException):
        pass

    def interrupt(*_):
        raise Interrupt

    previous = signal.signal(signal.SIGUSR1, interrupt)
    timer = threading.Timer(0.05, signal.raise_signal, [signal.SIGUSR1])
    try:
        with members(2) as pair, pytest.raises(Interrupt):
            if wait is WAITS["queued"]:  # Python's own locks notice only their thread's signals.
                main = threading.get_ident()
                timer = threading.Timer(0.05, signal.pthread_kill, [main, signal.SIGUSR1])
            timer.start()
            wait(pair[0])
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, previous)


def test_bad_tensors_are_turned_down_and_the_group_goes_on():
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    with members(2) as pair:
        with pytest.raises(ValueError, match="no memory of its own"):
            run(pair[0], "all_reduce", [freed], op="sum")
        with pytest.raises(ValueError, match="float8_e5m2 tensors cannot be reduced"):
            run(pair[0], "all_reduce", [torch.ones(4, dtype=torch.float8_e5m2)], op="sum")
        with pytest.raises(ValueError, match="The peer is 2"):
            send(pair[0], torch.ones(1), 2)
        assert_in_step(pair)
