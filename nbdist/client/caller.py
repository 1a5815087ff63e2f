"""Fits a Cluster to whoever uses it. This is a script's side; the magics have a notebook's."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple

from nbdist.client import jobs, spelling
from nbdist.client.observer import Observer
from nbdist.client.output.console import Console
from nbdist.client.session import Session
from nbdist.protocol import requests

if TYPE_CHECKING:
    from nbdist.client.views.document import Document


class Origin(NamedTuple):
    """Says which of a notebook's cells some code is. A script's code is none."""

    number: int = 0
    first_line: int = 1
    cell_id: str | None = None
    notebook_names: Collection[str] = ()


class Caller:
    """Prints what a Cluster has to show, and words its errors in Python."""

    namespace: dict[str, object] | None = None  # The notebook's variables.

    def wording(self) -> AbstractContextManager[None]:
        """Word the block's errors for this caller."""
        return spelling.errors_in_python()

    def observer(self) -> Observer:
        """Make the observer of a job that is not a cell."""
        return _ScriptConsole()

    def cell_observer(
        self, session: Session, shown: list[int] | None = None, merged: bool = True
    ) -> Observer:
        return _ScriptConsole(shown, merged)

    def origin(self) -> Origin:
        return Origin()

    def draw(self, document: "Document") -> None:
        print(document)

    def start_job(self, session: Session, cell: requests.Run, observer: Observer) -> jobs.Job:
        return jobs.start(session, cell, observer, lambda error: observer.close())


class _ScriptConsole(Console):
    def say(self, text: str) -> None:
        super().say(spelling.commands(text))
