"""Recipes for what belongs to a process, such as a file or a lock. Each is made anew."""

import csv
import gc
import gzip
import io
import multiprocessing
import os
import stat
import tempfile
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any

from nbdist.rank.resume import objects
from nbdist.rank.resume.recipes import Recipe, Unkeepable, filled, rebuilder, reducer
from nbdist.rank.resume.streams import DATA, WORKERS, Reader, Writer, attribute_of

_STANDARD = ("__stdin__", "__stdout__", "__stderr__")
_FROM_EMPTY = ("wb", "xb")
_MAX_KEPT_BYTES = 2**22
_SAMPLE = 2**14
_FUTURE_SECONDS = 30
_DIALECT = ("delimiter", "doublequote", "escapechar", "lineterminator", "quotechar", "quoting")
_BAR = ("desc", "total", "leave", "unit", "unit_scale", "bar_format", "mininterval")

# Files.


@reducer(io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
def _binary_file(writer: Writer, file: Any) -> Recipe:
    if file.closed:
        return closed_file, (file.name,)
    if file.fileno() < len(_STANDARD):
        return attribute_of, ("sys", f"{_STANDARD[file.fileno()]}.buffer")
    file.flush()
    status, path = os.fstat(file.fileno()), os.readlink(f"/proc/self/fd/{file.fileno()}")
    if not ((stat.S_ISREG(status.st_mode) and status.st_nlink) or path == os.devnull):
        raise Unkeepable("it is an open pipe, socket or temporary file")
    written = None
    if file.mode in _FROM_EMPTY and status.st_size <= _MAX_KEPT_BYTES:
        written = Path(path).read_bytes()  # The job may yet write another file over it.
    return binary_file, (path, file.mode, file.tell(), not isinstance(file, io.FileIO), written)


@rebuilder
def closed_file(reader: Reader, name: Any) -> Any:
    with open(os.devnull, "rb", buffering=0) as file:
        file.name = name  # type: ignore[misc]
    return file


@rebuilder
def binary_file(
    reader: Reader, path: str, mode: str, position: int, buffered: bool, written: bytes | None
) -> Any:
    """Open a file again, at its place. One that the job wrote from its start is put back."""

    def without_emptying(path: str, flags: int) -> int:
        return os.open(path, flags & ~(os.O_TRUNC | os.O_EXCL), 0o666)

    def rewind() -> None:
        if written is None:
            file.truncate(position)
        else:
            Path(path).write_bytes(written)

    if mode != "rb":
        os.makedirs(os.path.dirname(path), exist_ok=True)
    file = open(path, mode, -buffered, opener=without_emptying)  # noqa: SIM115
    if mode in _FROM_EMPTY and path != os.devnull:
        if reader.rewinds and (written is not None or position <= os.path.getsize(path)):
            reader.at_finish(DATA, rewind)
        else:
            position = os.path.getsize(path)
    if "a" not in mode:
        file.seek(position)
    return file


@reducer(gzip.GzipFile)
def _gzip_file(writer: Writer, file: Any) -> Recipe:
    if file.closed:
        return closed_file, (file.name,)
    if not (file.readable() and file.myfileobj):
        raise Unkeepable("it is a compressed file that is being written")
    return filled(gzip.GzipFile, (os.path.abspath(file.name),), seek, file.tell())


@rebuilder
def seek(reader: Reader, file: Any, position: tuple[int]) -> None:
    file.seek(*position)


@reducer(io.TextIOWrapper)
def _text_file(writer: Writer, file: Any) -> Recipe:
    if file.closed:
        return closed_file, (file.name,)
    with suppress(OSError, IndexError):
        return attribute_of, ("sys", _STANDARD[file.fileno()])
    position, newline = None, None
    if file.writable():
        file.flush()
    if file.readable() and file.seekable():
        position = _tell(file)
        newline = "" if "\r" in file.read(_SAMPLE) else None  # It does not say how it was opened.
        file.seek(position)
    return text_file, (
        file.buffer,
        file.encoding,
        file.errors,
        newline,
        file.line_buffering,
        position,
    )


@rebuilder
def text_file(reader: Reader, buffer: Any, *settings: Any) -> Any:
    file = io.TextIOWrapper(buffer, *settings[:-1])
    if settings[-1] is not None:
        file.seek(settings[-1])
    return file


def _tell(file: Any) -> int:
    """Give a text file's position, which Python withholds in a loop over its lines."""
    with suppress(OSError):
        return file.tell()
    buffer = file.buffer
    tail = buffer.readline()
    end, buffer.read = buffer.tell(), lambda *_: tail
    try:
        ahead = file.read()  # What it has decoded and not yet given, up to the end of a line.
    finally:
        del buffer.read
    wanted = ahead.encode(file.encoding.removesuffix("-sig"), file.errors)
    first = max(0, end - len(wanted) - ahead.count("\n") - 1)
    buffer.seek(first)
    data = buffer.read(end - first)
    for at in range(len(data) - len(wanted), -1, -1):
        if wanted in (data[at:], data[at:].replace(b"\r\n", b"\n")) and (
            not first + at or data[at - 1 : at] == b"\n"
        ):
            return file.seek(first + at)
    raise RuntimeError(f"The place in {file.name} is lost. Read it with `readline`, or as bytes.")


@reducer("_csv.writer", "_csv.reader")
def _csv(writer: Writer, table: Any) -> Recipe:
    held = [each for each in gc.get_referents(table) if each not in (table.dialect, type(table))]
    dialect = {name: getattr(table.dialect, name) for name in _DIALECT}
    if type(table).__name__ == "reader":
        return csv_table, (csv.reader, held[0], dialect)
    return csv_table, (csv.writer, held[0].__self__, dialect)


@rebuilder
def csv_table(reader: Reader, make: Any, file: Any, dialect: dict[str, Any]) -> Any:
    return file if getattr(file, "closed", False) else make(file, **dialect)


@reducer(tempfile.TemporaryDirectory)
def _temporary_folder(writer: Writer, folder: Any) -> Recipe:
    if os.path.isdir(folder.name):
        writer.later(make_folder, folder.name)
    return objects.instance(writer, folder)


@rebuilder
def make_folder(reader: Reader, path: str) -> None:
    os.makedirs(path, 0o700, exist_ok=True)


# Weak references.


@reducer(weakref.ref)
def _weak_reference(writer: Writer, reference: Any) -> Recipe:
    return weakly, (type(reference), reference())


@reducer(*weakref.ProxyTypes)
def _proxy(writer: Writer, proxy: Any) -> Recipe:
    try:
        return weakly, (weakref.proxy, proxy.__repr__.__self__)
    except ReferenceError:
        return weakly, (weakref.proxy, None)


@rebuilder
def weakly(reader: Reader, kind: Any, target: Any) -> Any:
    if target is None:
        return weakref.proxy(set()) if kind is weakref.proxy else weakref.ref(set())
    return kind(target)


@reducer(weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
def _weak_dictionary(writer: Writer, table: Any) -> Recipe:
    return type(table), (), None, None, iter(list(table.items()))


@reducer(weakref.finalize)
def _finalizer(writer: Writer, finalizer: Any) -> Recipe:
    writer.noted.append(finalizer)
    return objects.instance(writer, finalizer)


@reducer(TracebackType)
def _traceback(writer: Writer, traceback: Any) -> Recipe:
    return type(None), ()


# Threads.


@reducer(type(threading.Lock()))
def _lock(writer: Writer, lock: Any) -> Recipe:
    return new_lock, (False, lock.locked())


@reducer(type(threading.RLock()))
def _recursive_lock(writer: Writer, lock: Any) -> Recipe:
    return new_lock, (True, f"owner={threading.get_ident()} " in repr(lock))


@rebuilder
def new_lock(reader: Reader, recursive: bool, held: bool) -> Any:
    lock = threading.RLock() if recursive else threading.Lock()
    if held:
        lock.acquire()
    return lock


@reducer(threading.local)
def _thread_local(writer: Writer, local: Any) -> Recipe:
    held = gc.get_referents(local)  # With the arguments that each thread's `__init__` gets.
    args = next((each for each in held if type(each) is tuple), ())
    named = (each for each in held if type(each) is dict and each is not vars(local))
    kwargs = next((each for each in named if all(type(key) is str for key in each)), {})
    return filled(thread_local, (type(local), args, kwargs), objects.update_attributes, vars(local))


@rebuilder
def thread_local(reader: Reader, kind: Any, args: Any, kwargs: Any) -> Any:
    return kind.__new__(kind, *args, **kwargs)


@reducer(threading.Thread)
def _thread(writer: Writer, thread: threading.Thread) -> Recipe:
    if thread.is_alive() or thread.ident is None:
        raise Unkeepable("it is a thread that has yet to end")
    return ended_thread, ()


@rebuilder
def ended_thread(reader: Reader) -> threading.Thread:
    (thread := threading.Thread()).start()
    thread.join()
    return thread


@reducer(ThreadPoolExecutor)
def _pool(writer: Writer, pool: ThreadPoolExecutor) -> Recipe:
    return ThreadPoolExecutor, (pool._max_workers,)


@reducer(Future)
def _future(writer: Writer, future: Future[Any]) -> Recipe:
    try:
        future.exception(timeout=_FUTURE_SECONDS)
    except TimeoutError:
        raise Unkeepable("it is the future of work that has yet to end") from None
    return objects.instance(writer, future)


@reducer("multiprocessing.sharedctypes.Synchronized")
def _shared_value(writer: Writer, shared: Any) -> Recipe:
    return shared_value, (type(shared.get_obj()), shared.value)


@rebuilder
def shared_value(reader: Reader, kind: Any, value: Any) -> Any:
    return multiprocessing.Value(kind, value)


# Displays and logs.


@reducer("tqdm.std.tqdm")
def _bar(writer: Writer, bar: Any) -> Recipe:
    settings = {name: getattr(bar, name) for name in _BAR if hasattr(bar, name)}
    settings |= {"initial": bar.n, "disable": bar.disable}
    own = {
        name: each for name, each in vars(bar).items() if name.startswith(("iterable", "postfix"))
    }
    return filled(type(bar).__new__, (type(bar),), fill_bar, settings, own)


@rebuilder
def fill_bar(reader: Reader, bar: Any, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    settings, own = state
    bar.disable, bar.disp = True, lambda **_: None  # If the restore is given up, its loop ends.

    def show() -> None:
        type(bar).__init__(bar, **settings)  # Given its iterable, it might begin that again.
        vars(bar).update(own)

    reader.at_finish(WORKERS, show)


@reducer("rich.live._RefreshThread")
def _refresher(writer: Writer, thread: Any) -> Recipe:
    state = thread.live, thread.refresh_per_second, not thread.done.is_set()
    return filled(objects.shell, (type(thread),), fill_refresher, *state)


@rebuilder
def fill_refresher(reader: Reader, thread: Any, state: tuple[Any, float, bool]) -> None:
    type(thread).__init__(thread, *state[:2])
    if state[2]:
        reader.at_finish(WORKERS, thread.start)


@reducer("rich.file_proxy.FileProxy")
def _redirection(writer: Writer, proxy: Any) -> Recipe:
    return filled(type(proxy), (None, None), objects.update_attributes, vars(proxy))


@reducer("torch.utils.tensorboard.writer.SummaryWriter", "tensorboardX.writer.SummaryWriter")
def _summary_writer(writer: Writer, events: Any) -> Recipe:
    events.flush()
    own = vars(events) | {"file_writer": None, "all_writers": None}  # It opens them as it needs to.
    return filled(objects.shell, (type(events),), objects.set_attributes, own, {})
