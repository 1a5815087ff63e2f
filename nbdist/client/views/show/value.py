"""The picture of `%dist show`: what is wrong comes first, and then what the ranks hold."""

from collections.abc import Iterator

import numpy as np

from nbdist.client.inspection import MAX_COPIES, MAX_PARTS
from nbdist.client.views.document import Document, Table, Text
from nbdist.client.views.show import phrases, pictures, tree
from nbdist.client.views.show.phrases import label, named, ranks_of
from nbdist.diagnostics import wording
from nbdist.diagnostics.comparison import Compared, Comparison, Copy, sides
from nbdist.protocol.summaries import Plain, Statistics, TensorSummary

_MAX_ERRORS = 4
_MAX_ERROR = 400
_MAX_SHARDS = 8
_MAX_UNREAD = 3
_MAX_ROWS, _MAX_COLUMNS, _SHORT = 16, 4, 16


def document(found: Comparison) -> Document:
    kinds = " or ".join(dict.fromkeys(each.kind for each in found.summaries.values()))
    page = Document(found.expression, f"{kinds} on {named(found.summaries)}", list(_errors(found)))
    part = found.parts[0]
    if found.parts[1:] or part.path or not found.complete:
        page.findings += _findings_by_name(found)
        page.blocks += tree.blocks(found)
    elif all(isinstance(copy.value, TensorSummary) for copy in part.copies):
        _tensor(page, part)
    else:
        page.findings += [Text(each, "broken") for each in phrases.not_finite(part)]
        page.findings += _agreement(part)
        page.blocks += _values(part)
    return page


def _errors(found: Comparison) -> Iterator[Text]:
    alike = sides(found.errors, lambda e: e if len(e) <= _MAX_ERROR else f"{e[:_MAX_ERROR]}…")
    for error, ranks in list(alike.items())[:_MAX_ERRORS]:
        yield Text(f"{named(ranks)} raised {error}", "broken")
    if rest := [rank for ranks in list(alike.values())[_MAX_ERRORS:] for rank in ranks]:
        yield Text(f"{named(rest)} raised other errors", "broken")


def _agreement(part: Compared) -> Iterator[Text]:
    if part.odd:
        yield Text(f"The ranks hold {len(part.copies)} different values.", "odd")
    if part.unread:
        yield Text(f"It {part.unread}.")
    elif part.varies:
        yield Text(f"The ranks differ by design: {part.by_design}.")
    elif len(part.values) > 1 and not part.odd:
        yield Text(f"The same on {named(part.values)}.", "good")


def _findings_by_name(found: Comparison) -> Iterator[Text]:
    flawed, differing = [part for part in found.parts if part.not_finite], found.differing()
    for part in flawed[:MAX_PARTS]:
        first, *rest = phrases.not_finite(part)
        if rest:
            first += f"; not finite on {named(ranks_of(part.not_finite))} in all"
        yield Text(f"{tree.name(part.path)}: {first}", "broken")
    if more := flawed[MAX_PARTS:]:
        yield Text(f"{_several(more)} not finite on {_where(more, 'not_finite')}.", "broken")
    for part in differing[:MAX_PARTS]:
        yield Text(f"{tree.name(part.path)}: {'; '.join(phrases.differences(part, 1))}", "odd")
    if more := differing[MAX_PARTS:]:
        yield Text(f"{_several(more)} different on {_where(more, 'odd')}.", "odd")
    everyone = len(found.summaries)
    partial = [p for p in found.parts if len(p.values) < everyone and not p.by_design]
    if partial:
        words = f"{tree.name(partial[0].path)} is only on {named(partial[0].values)}"
        if partial[1:]:
            words += f", and {len(partial) - 1:,} more are not on every rank"
        yield Text(f"{words}.", "odd")
    gaps = list(_not_read(found))
    yield from gaps
    meant = [p for p in found.parts if p.by_design and (p.varies or len(p.values) < everyone)]
    for reason in dict.fromkeys(part.by_design for part in meant):
        first, *rest = (tree.name(part.path) for part in meant if part.by_design == reason)
        who = f"{first} and {len(rest):,} more differ" if rest else f"{first} differs"
        yield Text(f"{who} by design: {reason}.")
    if flawed or differing or partial or gaps:
        return
    if any(len(copy.ranks) > 1 for part in found.parts for copy in part.copies):
        what = "all else" if meant else "all"
        words = f"Everything is finite, and {what} that is replicated is the same, bit for bit."
        yield Text(words, "good")
    else:
        yield Text("Everything is finite.", "good")


def _not_read(found: Comparison) -> Iterator[Text]:
    unread = [part for part in found.parts if part.unread]
    for part in unread[:_MAX_UNREAD]:
        yield Text(f"{tree.name(part.path)} {part.unread}.")
    if more := unread[_MAX_UNREAD:]:
        yield Text(f"{_several(more)} not read.")
    if not found.complete:
        yield Text(f"Only its first {len(found.parts):,} parts were read. Show a part of it.")


def _several(parts: list[Compared]) -> str:
    if len(parts) == 1:
        return f"{tree.name(parts[0].path)} is also"
    return f"{len(parts):,} more, from {tree.name(parts[0].path)} on, are"


def _where(parts: list[Compared], which: str) -> str:
    return named({rank for part in parts for rank in ranks_of(getattr(part, which))})


def _tensor(page: Document, part: Compared) -> None:
    first, where = part.first, phrases.devices(part.values.values())  # type: ignore[arg-type]
    sharding = first.sharding if part.uniform else None
    if part.uniform:
        page.subtitle = f"{phrases.form(first)} on {where}, {tree.sizes([part])} a rank"
    page.findings += [Text(each, "broken") for each in phrases.not_finite(part)]
    page.findings += [Text(each, "odd") for each in phrases.differences(part)]
    if part.unread:
        page.findings.append(Text(f"It {part.unread}, so no values were compared."))
    elif not part.odd and (words := list(_in_order(part))):
        page.findings.append(Text(" ".join(words), "good"))
    if sharding is not None:
        page.blocks += _layout(page.title, part)
    if part.uniform and not first.shape and not (sharding or first.unread):
        page.blocks += _values(part)
    else:
        page.blocks += _copies(part, _MAX_SHARDS if sharding else MAX_COPIES + 1)


def _in_order(part: Compared) -> Iterator[str]:
    if any(len(copy.ranks) > 1 for copy in part.norms):
        if part.norms[1:]:
            yield "Replicas of each piece are the same, bit for bit."
        else:
            yield f"The same on {named(ranks_of(part.norms))}, bit for bit."
    if not part.not_finite:
        yield "All finite."


def _layout(expression: str, part: Compared) -> Iterator[Text]:
    sharding = part.first.sharding
    words = f"A DTensor, placed as {sharding.placements} on a mesh of {sharding.mesh}."
    if (whole := part.whole) is not None and whole.low is not None:
        words += f" As a whole: {phrases.span(whole)}, norm {phrases.norm(whole)}."
    if sharding.partial:
        base = expression if expression.isidentifier() else f"({expression})"
        words += (
            f" Its value is the {sharding.partial} of the ranks' terms below, which "
            f"`%dist show {base}.full_tensor()` works out."
        )
    yield Text(words)
    if drawing := pictures.layout(part):
        yield Text("", image=drawing[0])
        if len(sharding.shape) > 2:
            down, across = drawing[1]
            yield Text(
                f"Dimension {down} runs down, and dimension {across} across.", "minor", legend=True
            )


def _copies(part: Compared, most: int) -> Iterator[Table | Text]:
    sharded = part.uniform and part.first.sharding is not None
    order = [*part.not_finite, *part.odd, *part.copies] if sharded else [*part.norms, *part.odd]
    shown = sorted(list(dict.fromkeys(order))[:most], key=lambda copy: copy.ranks)
    drawn = not sharded or len(shown) <= MAX_COPIES
    maps = [c.value.sketch.means for c in shown if drawn and c.value.sketch.means is not None]
    means = np.concatenate([np.zeros(0), *(each[~np.isnan(each)] for each in maps)])
    low, high = (float(means.min()), float(means.max())) if means.size else (np.nan, np.nan)
    rows: list[list[Text | str]] = []
    for copy in shown:
        value = copy.value
        own = phrases.devices(part.values[rank] for rank in copy.ranks)  # type: ignore[misc]
        holds = phrases.piece(value) if part.uniform else f"{phrases.form(value)} on {own}"
        picture = _sketch(value, low, high) if drawn else Text(value.sketch.values, code=True)
        rows.append([_ranks(copy), Text(holds, code=True), *_numbers(value.statistics), picture])
    if rest := [copy for copy in part.copies if copy not in shown]:
        together = Statistics.of_all([copy.value.statistics for copy in rest])
        span, norms, flaws = _numbers(together)
        sizes = [copy.value.statistics.norm for copy in rest]
        norms = phrases.span(Statistics(min(sizes), max(sizes)))
        more = Text(f"{len(rest)} more {'pieces' if sharded else 'versions'}", "minor")
        holds_, last = (more, "") if sharded else ("", more)
        rows.append([label(ranks_of(rest)), holds_, span, norms, flaws, last])
    yield Table(["Ranks", "Holds", "Range", "Norm", "Not finite", "Values"], rows)
    notes = []
    if maps:
        yield from _legend(low, high, flawed=any(np.isnan(each).any() for each in maps))
    if part.not_finite:
        notes.append("Range and norm are those of the finite values.")
    if "complex" in part.first.dtype:
        notes.append("Range and picture are of magnitudes.")
    if notes:
        yield Text(" ".join(notes), "minor")


def _legend(low: float, high: float, flawed: bool) -> Iterator[Text]:
    words = "A heat map shows each block's mean, on this scale."
    if high > low:
        ends = f"From dark at {phrases.number(low)} to light at {phrases.number(high)}"
        yield Text(ends, image=pictures.scale(low, high), legend=True)
    elif np.isfinite(low):
        words = f"A heat map shows each block's mean, which is {phrases.number(low)} throughout."
    else:
        words = ""
    cross = " A white block, or a cross, is not finite." if flawed else ""
    yield Text(f"{words}{cross}".strip(), "minor", legend=True)


def _ranks(copy: Copy) -> Text:
    return Text(label(copy.ranks), "broken" if not copy.finite else "odd" if copy.unlike else "")


def _numbers(statistics: Statistics) -> list[str]:
    return [phrases.span(statistics), phrases.norm(statistics), phrases.flaws(statistics)]


def _sketch(value: TensorSummary, low: float, high: float) -> Text:
    sketch = value.sketch
    if sketch.means is not None:
        return Text("", image=pictures.heat_map(sketch.means, low, high))
    if sketch.histogram:
        image, text = pictures.histogram(sketch.histogram)
        return Text(text, image=image)
    return Text(sketch.values, code=True)


def _values(part: Compared) -> Iterator[Table | Text]:
    """Tabulates each rank's value. Short ones run on in further columns, to fit the screen."""
    texts = [
        copy.value.text if isinstance(copy.value, Plain) else tree.brief(copy.value)
        for copy in part.copies
    ]
    cells: list[list[Text | str]] = [
        [label(copy.ranks), Text(text, "" if copy.finite else "broken", code=True)]
        for copy, text in zip(part.copies, texts, strict=True)
    ]
    most = _MAX_ROWS * (_MAX_COLUMNS if max(map(len, texts)) <= _SHORT else 1)
    count = -(-min(len(cells), most) // _MAX_ROWS)
    height = -(-min(len(cells), most) // count)
    rows = [[cell for pair in cells[:most][at::height] for cell in pair] for at in range(height)]
    yield Table(["Ranks", "Value"] * count, rows)
    if rest := part.copies[most:]:
        more = wording.counted(len(rest), "more value")
        yield Text(f"{more}, on {named(ranks_of(rest))}. --ranks shows them.", "minor")
    if len(set(texts)) < len(texts):
        yield Text("Values that read alike differ where their text is cut or rounded.", "minor")
