"""`input`, `getpass` and the debugger on a rank, answered in the notebook."""

import builtins
import getpass
import sys
from collections.abc import Callable
from queue import Empty, Queue
from types import TracebackType
from typing import Any

from IPython.core.debugger import Pdb

from nbdist.frames import is_users
from nbdist.protocol.control import Answer
from nbdist.protocol.tasks import Prompt

_CHECK_SECONDS = 0.05


def install(
    send: Callable[[Prompt], None],
    answers: Queue[Answer],
    running_task: Callable[[], int | None],
) -> None:
    def ask(prompt: object, password: bool) -> str:
        if (task := running_task()) is not None:
            send(Prompt(task, str(prompt), password))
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


def post_mortem(error: BaseException) -> None:
    traceback: TracebackType | None = error.__traceback__
    while traceback and traceback.tb_next and not is_users(traceback.tb_frame.f_code.co_filename):
        traceback = traceback.tb_next
    debugger = _Debugger()
    debugger.reset()
    debugger.botframe = traceback.tb_frame if traceback else None
    debugger.interaction(None, traceback)


class _Debugger(Pdb):
    def __init__(self) -> None:
        super().__init__(nosigint=True)

    def _cmdloop(self) -> Any:
        """pdb's own swallows KeyboardInterrupt, and the stop button must end the cell."""
        try:
            return self.cmdloop()
        except KeyboardInterrupt:
            self.set_continue()
            raise
