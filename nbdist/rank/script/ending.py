"""Does for a script what Python does as it exits, while the rank can still report."""

import atexit
import ctypes
import gc
import io
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

from nbdist.frames import is_users
from nbdist.rank.resume import settings

_BUFFERS = (io.BufferedWriter, io.BufferedRandom)


@contextmanager
def no_exit_handlers() -> Iterator[None]:
    """Drop those that the block registers. The engine's would end it before it had answered."""
    register, atexit.register = atexit.register, lambda function, *_, **__: function  # type: ignore[assignment]
    try:
        yield
    finally:
        atexit.register = register


def keep_users_handlers() -> None:
    """Have the handlers that the user's code registers kept where a snapshot finds them."""
    register, unregister = atexit.register, atexit.unregister

    def register_own(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (is_users(sys._getframe(1).f_code.co_filename) and callable(function)):
            return register(function, *args, **kwargs)
        settings.exit_handlers.append((function, args, kwargs))
        return function

    def unregister_own(function: Callable[..., object]) -> None:
        settings.exit_handlers[:] = [each for each in settings.exit_handlers if each[0] != function]
        unregister(function)

    atexit.register, atexit.unregister = register_own, unregister_own  # type: ignore[assignment]


def finish(namespace: dict[str, Any], joins: bool) -> None:
    """Wait for the script's threads if it `joins`, run its exit handlers, and write its files."""
    if joins:
        threading._shutdown()  # type: ignore[attr-defined]
    while settings.exit_handlers:
        function, args, kwargs = settings.exit_handlers.pop()
        try:
            function(*args, **kwargs)
        except (Exception, SystemExit):
            print(f"Exception ignored in atexit callback {function!r}:", file=sys.stderr)
            traceback.print_exc()
    atexit._run_exitfuncs()
    # Modules and definitions stay, since a `__del__` may use them.
    for name in reversed(list(namespace)):
        value = namespace.get(name)
        is_definition = isinstance(value, ModuleType | type) or type(value) is type(finish)
        if not (is_definition or name.startswith("__")):
            del value, namespace[name]
    _close_files()


def _close_files() -> None:
    """Close what is open for writing, each wrapper before the file that it writes to.

    The collector would close them in any order, and lose what a wrapper holds.
    """
    kinds = {kind for kind in _subclasses(io.IOBase.__base__) if not issubclass(kind, io.RawIOBase)}
    files = [each for each in gc.get_objects() if type(each) in kinds]
    files.sort(key=lambda each: (not isinstance(each, io.TextIOBase), type(each) in _BUFFERS))
    for file in files:
        with suppress(Exception):
            file.flush()
    gc.collect()  # A `__del__` may yet write to one.
    for file in files:
        with suppress(Exception):
            if file.writable() and file.fileno() > 2:
                file.close()
    ctypes.CDLL(None).fflush(None)


def _subclasses(kind: Any) -> Iterator[type]:
    for each in type.__subclasses__(kind):
        yield each
        yield from _subclasses(each)
