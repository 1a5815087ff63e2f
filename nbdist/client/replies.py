"""Waits for the coordinator's replies, on the caller's thread. No wait here is for ever."""

import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty
from typing import Any

from nbdist.client.connection import Connection, Replies
from nbdist.client.interrupt_guard import InterruptGuard
from nbdist.client.observer import Observer
from nbdist.errors import DistributedError, TrainingWarning, plain
from nbdist.protocol import requests
from nbdist.protocol.mistakes import action_of, filters_of

TICK_SECONDS = 0.02
_SLOW_TICK_SECONDS = 0.1  # For a background job, which may run for days.
SILENCE_SECONDS = 3.0
_STOP_SECONDS = 120.0
SILENT = "The cluster's coordinator does not answer. Is it suspended?"
_LEAVING = "This kernel is shutting down. The ranks go on, and `%dist attach NAME` returns to them."
_TOO_LATE = "Stopped, just as the ranks finished what they were doing."

Gone = Callable[[], Exception]  # Gives what to raise if the connection ends first.


def ask(connection: Connection, question: object, gone: Gone) -> Any:
    """Ask a question that the coordinator answers by itself, and soon."""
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


def stop(connection: Connection, guard: InterruptGuard, pid: int) -> None:
    """Ask the coordinator, which is process `pid`, to stop. Returns when it has."""
    _, answers = connection.request(requests.Stop())
    deadline = time.monotonic() + _STOP_SECONDS
    while connection.ended is None:
        silent = connection.silence > SILENCE_SECONDS
        if (silent and guard.pressed) or time.monotonic() > deadline:
            raise DistributedError(f"{SILENT} Its process is {pid}.")
        with suppress(Empty):
            answers.get(timeout=TICK_SECONDS)


def follow(
    connection: Connection,
    request: object,
    gone: Gone,
    observer: Observer,
    guard: InterruptGuard,
    frames: Sequence[Any] = (),
) -> tuple[Any, Any]:
    """Pass on all that comes of a request, and each press of the stop button, until its end.

    Gives its Done and frames. For a background job that has begun, gives its Accepted instead,
    and a function that follows it from there on any thread.
    """
    ticket, replies = connection.request(request, frames, observer)
    rest = partial(_pass_on, connection, ticket, replies, gone, observer)
    try:
        message, received = rest(guard)
    except BaseException:  # From a signal handler, say. Nobody would follow the job now.
        if not guard.leaving:
            connection.send(requests.Cancel(), ticket)
        raise
    return message, partial(rest, guard=None) if isinstance(
        message, requests.Accepted
    ) else received


def _pass_on(
    connection: Connection,
    ticket: int,
    replies: Replies,
    gone: Gone,
    observer: Observer,
    guard: InterruptGuard | None,
) -> tuple[requests.Done | requests.Accepted, list[Any]]:
    noticed, message = False, None
    raised: TrainingWarning | None = None
    try:
        while True:
            message = None
            with suppress(Empty):
                message, received = replies.get(
                    timeout=TICK_SECONDS if guard else _SLOW_TICK_SECONDS
                )
            match message:
                case requests.Done(error=error) if raised:
                    if error is None or error.kind == "KeyboardInterrupt":
                        error = requests.JobError.of(raised)
                    else:
                        observer.say(f"TrainingWarning: {raised}")
                    return replace(message, error=error), received
                case requests.Done(error=None) if guard and guard.undecided:
                    raise plain(KeyboardInterrupt(_TOO_LATE))
                case requests.Accepted() if guard and guard.undecided:
                    connection.send(requests.Cancel(), ticket)
                    return message, received
                case requests.Done() | requests.Accepted():
                    return message, received
                case requests.Ended():
                    raise gone()
                case requests.Notice(text):
                    observer.notice(text)
                case requests.Message(text):
                    observer.say(text)
                case requests.Warned(text, site, is_error):
                    action = action_of(filters_of(warnings.filters), text, site)
                    if action != "ignore" and (is_error or action == "error") and not raised:
                        raised = TrainingWarning(text)
                        connection.send(requests.Cancel(), ticket)
                    elif action != "ignore":
                        observer.say(f"TrainingWarning: {text}")
                case requests.Failing(error) if not raised:
                    observer.failing(error.exception())
                case requests.Charted(era):
                    observer.charted(era)
                case requests.InputWanted(prompt, password) if guard:
                    with guard.cutting_short():
                        connection.send(requests.Input(observer.ask(prompt, password)), ticket)
            if guard and guard.leaving:
                raise plain(KeyboardInterrupt(_LEAVING))
            if guard and guard.newly_pressed():
                connection.send(requests.Cancel(), ticket)
            silent = connection.silence > SILENCE_SECONDS
            if silent != noticed:
                noticed = silent
                observer.notice(SILENT if silent else "")
            if silent and guard and guard.pressed:
                raise plain(KeyboardInterrupt(f"Stopped waiting. {SILENT}"))
            observer.tick()
    finally:
        if not isinstance(message, requests.Accepted):
            connection.forget(ticket)
