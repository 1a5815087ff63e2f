"""Waiting for the coordinator's replies, on the caller's thread. No wait here is for ever."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from queue import Empty
from typing import Any

from nbdist.client.connection import Connection
from nbdist.client.interrupt_guard import InterruptGuard
from nbdist.client.observer import Observer
from nbdist.errors import DistributedError, plain
from nbdist.protocol import requests

TICK_SECONDS = 0.02
SILENCE_SECONDS = 3.0
SILENT = "The cluster's coordinator does not answer. Is it suspended?"

Gone = Callable[[], Exception]  # Gives what to raise if the connection ends first.


def ask(connection: Connection, question: Any, gone: Gone) -> Any:
    """For what the coordinator answers by itself, and soon."""
    ticket, replies = connection.request(question)
    try:
        while True:
            try:
                message, _ = replies.get(timeout=requests.HEARTBEAT_SECONDS)
            except Empty:
                if connection.silence > SILENCE_SECONDS:
                    raise DistributedError(SILENT) from None
                continue
            if isinstance(message, requests.Ended):
                raise gone()
            if isinstance(message, requests.Done):
                if message.error is not None:
                    raise message.error.exception()
                return message.value
    finally:
        connection.forget(ticket)


def follow(
    connection: Connection,
    request: Any,
    gone: Gone,
    observer: Observer,
    frames: Sequence[Any] = (),
    guard: InterruptGuard | None = None,
) -> tuple[requests.Done, list[Any]]:
    """Pass on all that comes of a request, and each press of the stop button, until its end."""
    noticed = False
    with nullcontext(guard) if guard else InterruptGuard() as guard:
        ticket, replies = connection.request(request, frames, observer)
        try:
            while True:
                message: Any = None
                with suppress(Empty):
                    message, received = replies.get(timeout=TICK_SECONDS)
                if isinstance(message, requests.Done):
                    return message, received
                if isinstance(message, requests.Ended):
                    raise gone()
                if isinstance(message, requests.Notice):
                    observer.notice(message.text)
                elif isinstance(message, requests.Remark):
                    observer.remark(message.text)
                elif isinstance(message, requests.InputWanted):
                    with guard.cutting_short():
                        text = observer.ask(message.prompt, message.password)
                        connection.send(requests.Input(text), ticket)
                if guard.newly_pressed():
                    connection.send(requests.Cancel(), ticket)
                silent = connection.silence > SILENCE_SECONDS
                if silent != noticed:
                    observer.notice(SILENT * (noticed := silent))
                if silent and guard.presses:
                    raise plain(KeyboardInterrupt(f"Stopped waiting. {SILENT}"))
                observer.tick()
        except BaseException:  # From a signal handler, say. Nobody would follow the job now.
            connection.send(requests.Cancel(), ticket)
            raise
        finally:
            connection.forget(ticket)
