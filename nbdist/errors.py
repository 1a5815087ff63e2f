"""The errors that users catch, and the warning that they filter."""

import sys
from collections.abc import Iterable
from typing import Any


class DistributedError(Exception):
    """Something went wrong among the ranks. `ranks` are those at fault."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.ranks)

    def _render_traceback_(self) -> list[str]:
        return message_only(self)


class RankError(DistributedError):
    """Code on a rank raised an exception."""


class MismatchError(DistributedError):
    """The ranks made calls that cannot match each other."""


class RankDiedError(DistributedError):
    """A rank's process ended, or its host was lost."""


class StartError(DistributedError):
    """The ranks could not be started."""


class TrainingWarning(UserWarning):
    """Training runs without an error, and its result is probably wrong."""

    def __init__(self, message: str) -> None:
        super().__init__(message)


def message_only(error: BaseException) -> list[str]:
    """What IPython shows in place of a traceback, whose frames would all be ours."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    verbose = shell is not None and shell.InteractiveTB.mode == "Verbose"
    text = (verbose and getattr(error, "_verbose", "")) or error
    return f"\x1b[31m{type(error).__name__}\x1b[39m: {text}".splitlines()


def with_verbose(error: BaseException, text: str) -> BaseException:
    """Give it another text, for `%xmode Verbose`."""
    error._verbose = text  # type: ignore[attr-defined]
    return error


def plain(error: BaseException) -> BaseException:
    """Have IPython show a built-in exception without a traceback through our code."""
    error._render_traceback_ = lambda: message_only(error)  # type: ignore[attr-defined]
    return error
