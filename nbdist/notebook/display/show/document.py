"""One description of a picture, from which both its HTML and its text are made."""

import base64
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from nbdist.notebook.display import markup
from nbdist.notebook.display.markup import escape
from nbdist.notebook.display.slots import Block, Slots

Tone = Literal["", "good", "odd", "broken", "minor"]
_LONG = 40
# A narrow table breaks a line anywhere but in a shape, a size or a rank's name.
_WITHIN_A_TERM = re.compile(r"(?<=\d,) (?=\d)|(?<=\d) (?=[KMGT]iB|B\b)|(?<=rank) |(?<=ranks) ")
_SYMBOLS = {"good": "✓ ", "odd": "≠ ", "broken": "✕ "}


class Text(NamedTuple):
    """With an `image`, an SVG, the words stand for it in the text form."""

    words: str
    tone: Tone = ""
    code: bool = False
    indent: int = 0
    image: str = ""
    legend: bool = False  # It explains an image, so the text form has no use for it.

    @property
    def plain(self) -> str:
        return "  " * self.indent + _SYMBOLS.get(self.tone, "") + self.words


class Table(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[Sequence[Text | str]]

    def filled(self) -> list[list[Text]]:
        """The head and the rows, without columns that are empty."""
        rows = [[c if isinstance(c, Text) else Text(c) for c in row] for row in self.rows]
        rows = [row + [Text("")] * (len(self.columns) - len(row)) for row in rows]
        kept = [i for i in range(len(self.columns)) if any(r[i].words or r[i].image for r in rows)]
        return [[row[i] for i in kept] for row in [list(map(Text, self.columns)), *rows]]


@dataclass
class Document:
    title: str
    subtitle: str = ""
    findings: list[Text] = field(default_factory=list)
    blocks: list[Table | Text] = field(default_factory=list)

    def show(self, slots: Slots | None) -> None:
        """Without `slots` there is no notebook, so it prints."""
        if slots is None:
            print(self.text())
        else:
            slots.show([Block({"text/html": self.html(), "text/plain": self.text()})])

    def text(self) -> str:
        lines = [": ".join(filter(None, [self.title, self.subtitle]))]
        lines += [finding.plain for finding in self.findings]
        for block in self.blocks:
            if isinstance(block, Table):
                lines += ["", *_text_table(block)]
            elif block.words and not block.legend:
                lines.append(block.plain)
        return "\n".join(lines).rstrip().encode(errors="replace").decode()

    def html(self) -> str:
        parts = [
            f'<div class="nbdist-title"><b><code>{escape(self.title)}</code></b> '
            f"{escape(self.subtitle)}</div>"
        ]
        parts += [f'<div class="nbdist-finding">{_html(each)}</div>' for each in self.findings]
        for block in self.blocks:
            inner = _html_table(block) if isinstance(block, Table) else _html(block)
            parts.append(f'<div class="nbdist-block">{inner}</div>')
        return markup.framed(f'<div class="nbdist-show">{"".join(parts)}</div>', "common", "show")


def _text_table(table: Table) -> Iterator[str]:
    rows = [[cell.plain for cell in row] for row in table.filled()]
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    for row in zip(*columns, strict=True):
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def _html_table(table: Table) -> str:
    head, *rows = table.filled()
    cells = "".join(f"<th>{escape(cell.words)}</th>" for cell in head)
    body = "".join(f"<tr><td>{'<td>'.join(map(_html, row))}" for row in rows)
    return f"<table><thead><tr>{cells}</tr></thead><tbody>{body}</tbody></table>"


def _html(text: Text) -> str:
    if text.image:  # An image, since sanitisers remove inline SVG.
        source = base64.b64encode(text.image.encode()).decode()
        return f'<img alt="{escape(text.words)}" src="data:image/svg+xml;base64,{source}">'
    inner = _SYMBOLS.get(text.tone, "") + escape(text.words)
    inner = _WITHIN_A_TERM.sub("\N{NO-BREAK SPACE}", inner) if len(inner) < _LONG else inner
    inner = f"<code>{inner}</code>" if text.code else inner
    inner = (
        f'<div class="nbdist-branch">{"&emsp;" * text.indent}{inner}</div>'
        if text.indent
        else inner
    )
    return f'<span class="nbdist-{text.tone}">{inner}</span>' if text.tone else inner
