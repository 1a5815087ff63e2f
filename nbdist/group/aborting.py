"""Which groups an abort takes down, and the aborting of their transports."""

from collections.abc import Callable, Sequence
from itertools import dropwhile

from nbdist.group.ledger import Ledger
from nbdist.group.reconfigurable import ReconfigurableGroup
from nbdist.group.transports.base import Transport
from nbdist.group.transports.nccl import NcclTransport


def with_followers(
    groups: Sequence[ReconfigurableGroup], ledger: Ledger, wanted: Callable[[str], bool]
) -> tuple[list[ReconfigurableGroup], bool]:
    """The wanted groups, with those that have a call behind one of theirs, and whether any has.

    An aborted stream runs on, so whatever follows would pass its garbage to other ranks.
    """
    logs = {group.dispatcher.log for group in groups if wanted(group.dispatcher.log.name)}
    on_gpu = [r for r in list(ledger.open.values()) if r.early and r.thread is None]
    spoiled = list(dropwhile(lambda record: record.log not in logs, on_gpu))
    logs |= {record.log for record in spoiled}
    return [group for group in groups if group.dispatcher.log in logs], bool(spoiled)


def transports(groups: Sequence[ReconfigurableGroup]) -> list[Transport]:
    return list(dict.fromkeys(t for group in groups for t in group.dispatcher.transports))


def on_nccl(groups: Sequence[ReconfigurableGroup]) -> list[NcclTransport]:
    return [each for each in transports(groups) if isinstance(each, NcclTransport)]


def abort(groups: Sequence[ReconfigurableGroup]) -> None:
    for group in groups:
        group.dispatcher.log.aborted = group.dispatcher.log.down = True
    for nccl in on_nccl(groups):  # Which then need not ask for what is under way.
        nccl.freeze()
    for transport in transports(groups):
        transport.abort()
