"""What IPython and Python keep for the user, unasked: past results and the last error."""

import sys
from typing import Any

_UNDERSCORES = ("_", "__", "___")
_LAST_ERROR = ("last_exc", "last_value", "last_traceback", "last_type")


def split(shell: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The user's variables, and the history, each by the expression that gives it."""
    own = _historys_names(shell) | {"Out", "_oh", "In", "_ih"}
    variables = {name: value for name, value in shell.user_ns.items() if name not in own}
    outputs = {f"Out[{number}]": value for number, value in _outputs(shell).items()}
    return variables, outputs | {name: getattr(shell.displayhook, name) for name in _UNDERSCORES}


def errors(last: BaseException | None) -> list[BaseException]:
    kept = [last, getattr(sys, "last_value", None)]
    return [error for error in kept if isinstance(error, BaseException)]


def forget(shell: Any) -> None:
    for name in _historys_names(shell):
        del shell.user_ns[name]
    for name in _UNDERSCORES:
        setattr(shell.displayhook, name, "")
    for name in [*_UNDERSCORES, *(f"_{number}" for number in _outputs(shell))]:
        shell.user_ns_hidden.pop(name, None)
    _outputs(shell).clear()
    shell.last_execution_result = None
    for name in _LAST_ERROR:
        vars(sys).pop(name, None)


def _outputs(shell: Any) -> dict[int, Any]:
    return shell.history_manager.output_hist


def _historys_names(shell: Any) -> set[str]:
    """Give the names that IPython has bound.

    `_` and `_3` are the user's own once the user has assigned to them.
    """
    names, given = shell.user_ns, shell.user_ns_hidden
    candidates = [*_UNDERSCORES, *(f"_{number}" for number in _outputs(shell))]
    return {name for name in candidates if name in names and names[name] is given.get(name, given)}
