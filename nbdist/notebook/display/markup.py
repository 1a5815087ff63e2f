"""What the dashboard's and the timeline's HTML have in common."""

import html
import re
import time
from functools import cache
from pathlib import Path

BROWSER = Path(__file__).with_name("browser")


def escape(text: object) -> str:
    """Lone surrogates, which a file name can hold, would make the message unsendable."""
    return html.escape(str(text).encode(errors="replace").decode())


@cache
def css(*names: str) -> str:
    text = "".join((BROWSER / f"{name}.css").read_text(encoding="utf-8") for name in names)
    return re.sub(r"\s+", " ", re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL))


def framed(content: str, *styles: str) -> str:
    """The `ignore` classes keep MathJax away from a `$` in the user's text."""
    classes = "nbdist tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}"><style>{css(*styles)}</style>{content}</div>'


def mount(view: str, picture: str) -> str:
    """A static picture, which the browser swaps for the live `view` while the kernel has one.

    It goes by class, since sanitisers remove ids and data attributes.
    """
    return f'<div class="nbdist-mount nbdist-view-{view}">{picture}</div>'


def as_of() -> str:
    """Every picture of a changing thing has it, so that none looks live once it is saved."""
    return time.strftime("as of %Y-%m-%d %H:%M:%S %Z")


def stamp(words: str) -> str:
    return f'<span class="nbdist-stamp">{escape(words)}</span>'
