"""A background job, as its own cell shows it."""

import sys
import time
from typing import Any

from nbdist.client import jobs
from nbdist.client.observer import Observer
from nbdist.client.session import Session
from nbdist.diagnostics import wording
from nbdist.notebook.display.cell import CellView
from nbdist.protocol import requests


def cell_id(shell: Any) -> str | None:
    kernel = getattr(shell, "kernel", None)
    return kernel.get_parent().get("metadata", {}).get("cellId") if kernel else None


def start(session: Session, spec: requests.Run, observer: Observer) -> None:
    began = time.monotonic()

    def on_start(cell: int) -> None:
        text = f"Cell {cell} runs in the background. See `%dist wait` and `%dist cancel`."
        if isinstance(observer, CellView):
            observer.footer(text)
        else:
            print(text)

    def on_end(error: BaseException | None) -> None:
        text = f"The job has ended, after {wording.duration(time.monotonic() - began)}."
        if session.detached:
            text = "This notebook has detached. The job goes on, and `%dist attach` returns to it."
        elif error is not None:
            text = f"{type(error).__name__}: {error}"
        if isinstance(observer, CellView):
            observer.close(text)
        else:
            observer.close()
            print(text, file=sys.stderr if error else sys.stdout)

    jobs.start(session, spec, observer, on_end, on_start)
