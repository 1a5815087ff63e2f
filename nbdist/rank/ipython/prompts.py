"""`input`, `getpass` and the debugger on a rank, answered in the notebook."""

import builtins
import getpass
import pdb
import sys
from bdb import Bdb
from collections.abc import Callable
from queue import Empty, Queue
from types import FrameType, TracebackType

from IPython.core.debugger import Pdb

from nbdist.errors import DistributedError
from nbdist.frames import is_users, users_frame
from nbdist.protocol.control import Answer
from nbdist.protocol.tasks import Prompt
from nbdist.rank.interrupts import Interrupts
from nbdist.rank.tracebacks import escaped, innermost_users_line

_CHECK_SECONDS = 0.05


class Stopped(BaseException):
    """Ends a prompt's loop that has swallowed the stop button, as a debugger's does."""


def install(
    send: Callable[[Prompt], None],
    answers: Queue[Answer],
    running_task: Callable[[], int | None],
    interrupts: Interrupts,
) -> None:
    """Have `input`, `getpass` and `breakpoint` ask in the notebook."""
    last_asked: tuple[int | None, int] = (None, 0)  # In which task, and after how many presses.

    def ask(prompt: object, password: bool) -> str:
        nonlocal last_asked
        task, presses = running_task(), interrupts.delivered
        if last_asked[0] == task and presses > last_asked[1] and not interrupts.is_being_handled():
            raise Stopped("The stop button has ended this prompt.")
        if task is not None:
            last_asked = task, presses
            send(Prompt(task, escaped(str(prompt)), password))
        while task is not None and running_task() == task:
            try:
                answer = answers.get(timeout=_CHECK_SECONDS)
            except Empty:
                continue
            if answer.task == task and answer.text is not None:
                return answer.text
            if answer.task == task:
                break
        raise EOFError("The notebook cannot take input here.")

    builtins.input = lambda prompt="": ask(prompt, False)
    getpass.getpass = lambda prompt="Password: ", stream=None, **_: ask(prompt, True)
    sys.breakpointhook = lambda *_, **__: _Debugger().set_trace(sys._getframe(1))


def post_mortem(error: BaseException) -> bool:
    """Debug an error. False if none of the user's code was running, as at a cell's end."""
    if innermost_users_line(error) is None and isinstance(error, DistributedError):
        return False
    traceback: TracebackType | None = error.__traceback__
    while traceback and traceback.tb_next and not is_users(traceback.tb_frame.f_code.co_filename):
        traceback = traceback.tb_next
    debugger = _Debugger()
    debugger.reset()
    debugger.botframe = traceback.tb_frame if traceback else None
    debugger.interaction(None, traceback)
    return True


def stop_debugging() -> None:
    """End any debugger's tracing, since a cell may end in the middle of a `next` or `step`."""
    if isinstance(getattr(sys.gettrace(), "__self__", None), Bdb):
        sys.settrace(None)
    # From Python 3.14 `pdb.set_trace` takes up the last debugger again, in whatever state it is.
    if sys.version_info >= (3, 14) and (last := getattr(pdb.Pdb, "_last_pdb_instance", None)):
        last.stop_trace()
        pdb.Pdb._last_pdb_instance = None


class _Debugger(Pdb):
    """IPython's debugger, which keeps to the user's own frames."""

    def __init__(self) -> None:
        super().__init__(nosigint=True)

    def set_stepinstr(self) -> None:
        """A breakpoint stops at the next line on every Python, as it does up to 3.12."""
        self.set_step()

    def setup(self, frame: FrameType | None, traceback: TracebackType | None) -> None:
        """Begin, after an error, in the user's innermost frame. `down` leads into the library."""
        super().setup(frame, traceback)
        files = [each.f_code.co_filename for each, _ in self.stack]
        if frame is None and (users := [at for at, file in enumerate(files) if is_users(file)]):
            self.curindex = users[-1]
            self.curframe = self.stack[self.curindex][0]
            if sys.version_info < (3, 14):
                self.curframe_locals = self.curframe.f_locals

    def stop_here(self, frame: FrameType) -> bool:
        """Say whether to stop: never in IPython, between a cell's statements or after its last."""
        return users_frame(frame) is not None and super().stop_here(frame)
