"""Writes HTML and XML. Every string that is not `Markup` is escaped, so users' text stays text."""

import html
import re
import time
from functools import cache
from pathlib import Path

_STYLES = Path(__file__).with_name("styles")


class Markup(str):
    """A string that is HTML or XML already. Adding or formatting one gives plain text again."""


def joined(*parts: str) -> Markup:
    return Markup("".join([part if isinstance(part, Markup) else _escape(part) for part in parts]))


def tag(name: str, *content: str, **attributes: str | float) -> Markup:
    """Write an element. A `name` of `div.head` makes a div of the class `nbdist-head`."""
    start, end = _ends(name)
    return Markup(f"{start}{_attributes(attributes)}>{joined(*content)}{end}")


def void(name: str, **attributes: str | float) -> Markup:
    """Write an element that cannot have content."""
    return Markup(f"<{name}{_attributes(attributes)}/>")


def around(name: str, pieces: list[Markup]) -> list[Markup]:
    """Write an element as `tag` does, but keep the pieces apart."""
    start, end = _ends(name)
    return [Markup(f"{start}>"), *pieces, Markup(end)]


@cache
def css(*names: str) -> Markup:
    text = "".join((_STYLES / f"{name}.css").read_text(encoding="utf-8") for name in names)
    return Markup(re.sub(r"\s+", " ", re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)))


def as_of() -> str:
    """Give the time stamp that keeps a saved picture of a changing thing from looking live."""
    return time.strftime("as of %Y-%m-%d %H:%M:%S %Z")


def sendable(text: str) -> str:
    """Replace lone surrogates, which a file name can hold and a message cannot."""
    return text.encode(errors="replace").decode()


def _escape(text: str) -> str:
    return html.escape(sendable(text))


@cache
def _ends(name: str) -> tuple[str, str]:
    element, *classes = name.split(".")
    names = " ".join(f"nbdist-{each}" for each in classes)
    return f'<{element} class="{names}"' if classes else f"<{element}", f"</{element}>"


def _attributes(attributes: dict[str, str | float]) -> str:
    """Write `stroke_width` as `stroke-width`, and `class_` as `class`."""
    written = ""
    for name, value in attributes.items():
        written += f' {name.rstrip("_").replace("_", "-")}="{_escape(str(value))}"'
    return written
