"""Which groups a fault has broken, from reports alone."""

import pytest

from nbdist.diagnostics.damage import broken_groups
from nbdist.protocol.reports import Entry, GroupReport, Report, Signature
from nbdist.protocol.tasks import StateReply


def call(seq):
    return Entry("1", seq, seq, Signature("barrier"), thread="saver")


def report(rank, issued, **threads):
    group = GroupReport(range(2), issued, issued, entries={issued: call(issued)})
    return Report(rank, ending="ok", groups={"1": group}, **threads)


@pytest.mark.parametrize(
    ("peers_thread", "broken"),
    [({"threads_running": True}, set()), ({"thread_waits": (call(1),)}, set()), ({}, {"1"})],
)
def test_a_threads_call_is_lost_only_if_the_peers_thread_is_idle(peers_thread, broken):
    reports = {0: report(0, 2, thread_waits=(call(2),)), 1: report(1, 1, **peers_thread)}
    replies = {0: StateReply([], 2, [call(2)]), 1: StateReply([], 2)}
    assert broken_groups(reports, replies, ()) == broken
