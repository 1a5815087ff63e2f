"""Says why the ranks' calls do not match, as far as the evidence goes, and what to do about it."""

from collections.abc import Mapping

from nbdist.diagnostics import replicas, wording
from nbdist.diagnostics.comparison import sides
from nbdist.diagnostics.diagnosis import Verdict
from nbdist.diagnostics.outcome import Healing, Outcome
from nbdist.protocol.models import Model
from nbdist.protocol.reports import Entry
from nbdist.ranksets import named

_MAX_COUNTS = 4
_UNUSED = "On some ranks a parameter got no gradient. Build DDP with `find_unused_parameters=True`."
_ALL_SHARDS = "An FSDP2 model needs all its ranks for every pass, even to evaluate."
_SKIPPED_EXCHANGE = (
    "A backward pass repeats an all-to-all only where its result led to the loss. Does a rank skip "
    "an expert that got no tokens? Run it on the empty tensor instead."
)
_CONDITION = "under a condition, such as a counter, that differs between the ranks?"


def of_unequal_splits(verdict: Verdict, outcome: Outcome) -> str:
    """Name one part of an all-to-all on whose size its sender and its receiver differ."""
    assert verdict.exchange
    sender, receiver = verdict.exchange
    members = outcome.reports[sender].groups[verdict.calls[sender].group].ranks
    sent = wording.split_sizes(verdict.calls[sender], wording.SENT, members.index(receiver))
    expected = wording.split_sizes(verdict.calls[receiver], wording.EXPECTED, members.index(sender))
    to = "itself, but" if sender == receiver else f"rank {receiver}, which"
    return (
        f"rank {sender} sends {sent} to {to} expects {expected}. If the sizes vary, exchange them "
        "first, in an all-to-all of their own."
    )


def is_backward_exchange(entry: Entry) -> bool:
    return entry.in_backward and entry.signature.name.startswith("all_to_all")


def of_models_call(verdict: Verdict, outcome: Outcome, healing: Healing) -> str:
    """Advise on a call that a model's pass made. With no evidence, give nothing."""
    calls, alone = verdict.calls, not set(verdict.ranks) & set(outcome.asked)
    if not alone and any(map(is_backward_exchange, calls.values())):
        return _SKIPPED_EXCHANGE
    copies = replicas.models(healing.inventories).values()
    hit = next((each for each in copies if replicas.first(each).key in healing.repairs), {})
    callers = [hit[r] for r, entry in calls.items() if entry.by_model and r in hit]
    if not callers:
        return ""
    model = callers[0]
    if not model.sharded and any(each.unreduced for r, each in hit.items() if r not in calls):
        return _UNUSED
    if alone or model.evaluating:
        module = f"To use a DDP model on only some ranks, call `{model.name or 'model'}.module`."
        return _ALL_SHARDS if model.sharded else module
    return _of_training(hit, outcome, healing)


def _of_training(copies: Mapping[int, Model], outcome: Outcome, healing: Healing) -> str:
    model = replicas.first(copies)
    begun = {rank: each.forwards for rank, each in copies.items()}
    fewest, most = min(begun.values()), max(begun.values())
    if fewest == most:
        return f"Is a call, a layer or `no_sync()` {_CONDITION}"
    fact = f"In this cell {replicas.name_of(model)} began {_counts(begun, 'training pass', 'es')}."
    join = "" if model.sharded else f", or wrap the loop in `with {model.name or 'model'}.join():`"
    if loader := _uneven_loader(begun, healing):
        return (
            f"{fact} The ranks have uneven inputs: {loader}. Give each the same number "
            f"(DistributedSampler does, over one data set){join}."
        )
    if all(rank in outcome.ended("ok") for rank, count in begun.items() if count == fewest):
        return f"{fact} Have every rank's loop take as many turns{join}."
    return f"{fact} Does a loop end sooner on some ranks, or is a call {_CONDITION}"


def _uneven_loader(begun: Mapping[int, int], healing: Healing) -> str:
    """Describe a loader that has run out just where the ranks with the fewest passes stopped."""
    fewest = min(begun.values())
    loaders = {rank: healing.inventories[rank].loaders for rank in begun}
    for name in replicas.first(loaders):
        if all(name in own for own in loaders.values()):
            lengths = {rank: own[name] for rank, own in loaders.items()}
            shortest = min(lengths.values())
            is_same_ranks = all((lengths[r] == shortest) == (begun[r] == fewest) for r in begun)
            if is_same_ranks and not (fewest % shortest if shortest else fewest):
                return f"`{name}` has {_counts(lengths, 'batch', 'es')}"
    return ""


def _counts(counts: Mapping[int, int], noun: str, plural: str) -> str:
    """Word a number that differs by rank: `1 batch on rank 0 and 2 on ranks 1-3`."""
    (least, ranks), *rest = sorted(sides(counts, int).items())
    parts = [f"{least:,} {noun}{'' if least == 1 else plural} on {named(ranks)}"]
    parts += [f"{count:,} on {named(some)}" for count, some in rest[: _MAX_COUNTS - 1]]
    if len(rest) >= _MAX_COUNTS:
        parts.append("more on the others")
    return f"{', '.join(parts[:-1])} and {parts[-1]}"
