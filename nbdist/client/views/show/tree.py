"""A value with parts: a module or an optimiser as a tree, and a small container side by side."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from nbdist import ranksets
from nbdist.client.views.document import Table, Text
from nbdist.client.views.show import phrases
from nbdist.client.views.show.phrases import label, named, ranks_of
from nbdist.diagnostics import wording
from nbdist.diagnostics.comparison import Compared, Comparison, sides
from nbdist.protocol.summaries import Path, Plain, Statistics, TensorSummary

_FOLDED_ABOVE = 24
_MAX_ROWS = 120
_MAX_COLUMNS = _MAX_GROUPS = 4
_MAX_NAME = 100
_MAX_TEXTS = 2
_NUMBER = re.compile(r"(?<=[\[.])\d+(?=[\].])")
_ROLES = {"parameter": "parameters", "gradient": "gradients", "buffer": "buffers", "state": "state"}


def name(path: Path) -> str:
    text = "".join(path).lstrip(". ") or "(itself)"
    return text if len(text) <= _MAX_NAME else f"…{text[1 - _MAX_NAME :]}"


def brief(value: TensorSummary | Plain) -> str:
    if isinstance(value, Plain):
        return f"{value.text}, not read" if value.unread else value.text
    words = phrases.form(value), phrases.span(value.statistics), phrases.flaws(value.statistics)
    return value.sketch.values or ", ".join(filter(None, words))


def sizes(parts: Sequence[Compared]) -> str:
    """Gives the bytes on one rank, or from the least to the most."""
    held: Counter[int] = Counter()
    for part in parts:
        for rank, value in part.values.items():
            held[rank] += getattr(value, "nbytes", 0)
    return " to ".join(dict.fromkeys(wording.size(pick(held.values())) for pick in (min, max)))


def blocks(found: Comparison) -> Iterator[Table | Text]:
    roles = {role: [part for part in found.parts if part.role == role] for role in _ROLES}
    if any(roles.values()):
        rows = [_total(_ROLES[role], parts) for role, parts in roles.items() if parts]
        yield Table(["", "Tensors", "A rank holds", "Across ranks"], rows)
    if any(roles.values()) or len(found.parts) > _FOLDED_ABOVE:
        yield from _tree(found)
    else:
        yield from _side_by_side(found)


def _total(role: str, parts: Sequence[Compared]) -> list[Text | str]:
    kinds = Counter(
        "not alike" if part.odd else "sharded" if part.norms[1:] else _copied(part)
        for part in parts
    )
    counts = [f"{count:,} {kind}" for kind, count in kinds.most_common()]
    across = ", ".join(counts if counts[1:] else kinds)
    return [role, f"{len(parts):,}", sizes(parts), across]


def _copied(part: Compared) -> str:
    if part.unread:
        return "not read"
    if part.varies:
        return "each rank's own"
    return "replicated" if len(ranks_of(part.norms)) > 1 else "on one rank"


def _across(part: Compared, everyone: int) -> Text:
    if flawed := part.not_finite:
        return Text(f"not finite on {named(ranks_of(flawed))}", "broken")
    if part.odd:
        return Text(f"differs on {named(ranks_of(part.odd))}", "odd")
    sharding = getattr(part.first, "sharding", None)
    words = sharding.placements if sharding else _copied(part)
    if len(part.values) < everyone:
        only = f"only on {named(part.values)}"
        return Text(f"{only}, {words}" if sharding else only, "" if part.by_design else "odd")
    return Text(words)


def _tree(found: Comparison) -> Iterator[Table | Text]:
    """Draws the tree. Numbered parts that are alike, such as a model's layers, share a row."""
    settled = [part for part in found.parts if _is_settled(part, len(found.summaries))]
    fold = len(found.parts) - len(settled) > _FOLDED_ABOVE
    alike: dict[tuple[Hashable, ...], list[Compared]] = {}
    for part in (part for part in found.parts if not _is_settled(part, len(found.summaries))):
        pattern = tuple(_NUMBER.sub("#", step) for step in part.path) if fold else part.path
        key = pattern, phrases.form(part.first), _across(part, len(found.summaries))
        alike.setdefault(key, []).append(part)
    keys: list[Any] = list(alike)
    kept = set(sorted(keys, key=lambda key: not key[2].tone)[:_MAX_ROWS])
    root: dict[Any, Any] = {}
    for key in filter(kept.__contains__, keys):
        for path, parts in _folded(alike[key]):
            node = root
            for step in path:
                node = node.setdefault(step, {})
            node.setdefault(None, []).append((parts, key[2]))
    rows = list(_rows(root, 0))
    yield Table(["Name", "Tensor", "A rank holds", "Range", "Across ranks"], rows[: 2 * _MAX_ROWS])
    if len(keys) > len(kept) or rows[2 * _MAX_ROWS :]:
        yield Text("The tree is cut short, though all of it was compared. Show a part.", "minor")
    groups: dict[Path, list[str]] = {}
    for part in settled:
        setting = f"{part.path[-1][2:-2]}={brief(part.first)}"
        groups.setdefault(part.path[:-1], []).append(setting)
    for path, settings in list(groups.items())[:_MAX_GROUPS]:
        yield Text(f"{name(path)}, on every rank: {', '.join(settings)}", "minor")
    if len(groups) > _MAX_GROUPS:
        yield Text(f"{len(groups) - _MAX_GROUPS:,} more groups are alike on every rank.", "minor")


def _is_settled(part: Compared, everyone: int) -> bool:
    """Says whether it is an optimiser's setting that needs no row of its own."""
    alike = len(part.copies) == 1 and len(part.values) == everyone
    return part.role == "setting" and alike and not part.not_finite


def _folded(parts: list[Compared]) -> Iterator[tuple[Path, list[Compared]]]:
    """Yields paths with ranges for their numbers, each with exactly the parts it stands for."""
    numbers = [tuple(map(int, _NUMBER.findall("".join(part.path)))) for part in parts]
    columns = [set(column) for column in zip(*numbers, strict=True)]
    combinations = 1
    for column in columns:
        combinations *= len(column)
    if combinations == len(parts):
        labels = iter(map(ranksets.label, columns))
        yield tuple(_NUMBER.sub(lambda _: next(labels), step) for step in parts[0].path), parts
        return
    varying = next((at for at, column in enumerate(columns) if len(column) > 1), None)
    split: dict[int, list[Compared]] = {}
    for index, (part, own) in enumerate(zip(parts, numbers, strict=True)):
        split.setdefault(index if varying is None else own[varying], []).append(part)
    for some in split.values():
        yield from _folded(some)


def _rows(node: dict[Any, Any], depth: int) -> Iterator[list[Text | str]]:
    for step, below in node.items():
        if step is None:
            yield from (_row("(itself)", depth, *each) for each in below if not depth)
            continue
        path = [step]
        while len(below) == 1 and None not in below:  # An only child shares its parent's row.
            ((step, below),) = below.items()
            path.append(step)
        if None in below:
            yield from (_row(name(tuple(path)), depth, *each) for each in below[None])
        else:
            yield [Text(name(tuple(path)), code=True, indent=depth), "", sizes(list(_under(below)))]
        yield from _rows(below, depth + 1)


def _under(node: dict[Any, Any]) -> Iterator[Compared]:
    for step, below in node.items():
        yield from (p for parts, _ in below for p in parts) if step is None else _under(below)


def _row(title: str, depth: int, parts: list[Compared], across: Text) -> list[Text | str]:
    first, heading = parts[0].first, Text(title, code=True, indent=depth)
    if isinstance(first, Plain):
        texts = dict.fromkeys(brief(copy.value) for part in parts for copy in part.copies)
        words = ", ".join(list(texts)[:_MAX_TEXTS])
        more = ", …" if len(texts) > _MAX_TEXTS else ""
        return [heading, Text(words + more, code=True), "", "", across]
    copies = [c.value for p in parts for c in p.copies if isinstance(c.value, TensorSummary)]
    span = phrases.span(Statistics.of_all([value.statistics for value in copies]))
    if first.sharding is not None and first.sharding.partial:
        span = f"terms {span}"
    form = f"{len(parts):,} of {phrases.form(first)}" if parts[1:] else phrases.form(first)
    return [heading, form, sizes(parts), span, across]


def _side_by_side(found: Comparison) -> Iterator[Table | Text]:
    copies = [{rank: copy for copy in part.copies for rank in copy.ranks} for part in found.parts]
    alike = sides({rank: [own.get(rank) for own in copies] for rank in found.summaries}, tuple)

    def flawless(ranks: list[int]) -> bool:
        return all(own[ranks[0]].finite for own in copies if ranks[0] in own)

    first, *others = alike.values()
    shown = sorted([first, *sorted(others, key=flawless)[: _MAX_COLUMNS - 1]])
    rows = []
    for part, own in zip(found.parts, copies, strict=True):
        row: list[Text | str] = [Text(name(part.path), code=True)]
        for ranks in shown:
            if (copy := own.get(ranks[0])) is None:
                row.append(Text("missing", "minor"))
            else:
                tone: Any = "broken" if not copy.finite else "odd" if copy.unlike else ""
                row.append(Text(brief(copy.value), tone, code=True))
        rows.append(row)
    yield Table(["", *map(named, shown)], rows)
    if rest := [rank for ranks in others if ranks not in shown for rank in ranks]:
        yield Text(f"No room for {named(rest)}: see `--ranks {label(rest[:1])}`.", "minor")
