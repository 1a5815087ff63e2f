"""Passes on to the chart what transformers' Trainer and Lightning log.

It wraps their classes and adds nothing to their objects, so a resumed trainer goes on logging.
No wrapper is on the stack at a safe point, and none raises for a value that it cannot chart.
"""

import functools
import operator
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from types import ModuleType
from typing import Any

from nbdist import probes, training
from nbdist.group.after_import import after_import
from nbdist.protocol.metrics import MAX_KEYS, NewRun
from nbdist.rank.metrics import MetricsLog

_CONNECTOR = "trainer.connectors.logger_connector.logger_connector"
_TIMINGS = ("runtime", "_per_second", "_time")
_FROM_THE_START = NewRun(by_trainer=True)


def watch(log: MetricsLog) -> None:
    relay, guarded = _Relay(log), probes.LIGHTNING_LOGS.run
    after_import("transformers.trainer_callback", relay.watch_trainer)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        after_import(f"{package}.{_CONNECTOR}", functools.partial(guarded, relay.watch_connector))
        after_import(f"{package}.loops.fit_loop", functools.partial(guarded, relay.watch_fit))
    for package in ("lightning.fabric", "lightning_fabric"):
        after_import(f"{package}.fabric", relay.watch_fabric)


class _Relay:
    def __init__(self, log: MetricsLog) -> None:
        self._log = log
        self._names: set[str] = set()
        self._was_full = False
        self._evaluated: dict[str, Any] = {}
        self._inside = threading.local()  # A wrapper is running, and has heard what it passes on.

    def watch_trainer(self, module: ModuleType) -> None:
        def begun(_: Any, args: Any, state: Any, *rest: Any, **named: Any) -> None:
            if not state.global_step:
                self._log.new_run(_FROM_THE_START)

        def logged(_: Any, args: Any, state: Any, control: Any, logs: Any, **named: Any) -> None:
            begun(_, args, state)  # A new Trainer may evaluate first.
            names = {_with_split(key): value for key, value in logs.items() if key != "epoch"}
            results = {key: value for key, value in names.items() if not key.endswith(_TIMINGS)}
            # `evaluate()` after `train()` may only say again what the last step has.
            known = all(self._log.has(key, state.global_step) for key in names)
            if not known or results != self._evaluated:
                self._add(state.global_step, names)
            if any(key.startswith("eval/") for key in results):
                self._evaluated = results

        self._listen(module.CallbackHandler, "on_train_begin", begun)
        self._listen(module.CallbackHandler, "on_log", logged)

    def watch_connector(self, module: ModuleType) -> None:
        def logged(connector: Any, metrics: Mapping[str, Any], step: Any = None) -> None:
            trainer = connector.trainer
            self._watch_loggers(trainer.loggers)
            if step is None:
                step = int(metrics.get("step", trainer.fit_loop.epoch_loop._batches_that_stepped))
            self._add(step, metrics)

        self._listen(module._LoggerConnector, "log_metrics", logged)

    def watch_fit(self, module: ModuleType) -> None:
        def begun(loop: Any) -> None:
            self._watch_loggers(loop.trainer.loggers)
            if not loop.epoch_loop._batches_that_stepped:
                self._log.new_run(_FROM_THE_START)

        self._listen(module._FitLoop, "on_run_start", begun)

    def watch_fabric(self, module: ModuleType) -> None:
        self._listen(module.Fabric, "log_dict", self._logged_directly)

    def _watch_loggers(self, loggers: Iterable[Any]) -> None:
        """Hear callbacks such as LearningRateMonitor, which call the loggers themselves."""
        for logger in loggers:
            self._listen(type(logger), "log_metrics", self._logged_directly)

    def _logged_directly(self, _: Any, metrics: Mapping[str, Any], step: Any = None) -> None:
        self._add(step, metrics)

    def _listen(self, kind: Any, name: str, listener: Callable[..., None]) -> None:
        """Have a method call `listener` first, with its own arguments."""
        method, inside = getattr(kind, name), self._inside
        if hasattr(method, "nbdist_listens"):
            return

        @functools.wraps(method)
        def heard(*arguments: Any, **named: Any) -> Any:
            if getattr(inside, "now", False):
                return method(*arguments, **named)
            with suppress(TypeError, ValueError):  # A step that is no whole number.
                listener(*arguments, **named)
            inside.now = True
            try:
                return method(*arguments, **named)
            finally:
                inside.now = False

        heard.nbdist_listens = True  # type: ignore[attr-defined]
        setattr(kind, name, heard)

    def _add(self, step: Any, metrics: Mapping[str, Any]) -> None:
        step = None if step is None else operator.index(step)
        values = {}
        for key, value in metrics.items():
            name = f"my_{key}" if key in ("rank", "time") else str(key)
            if name != "step" and self._has_room(name):
                with suppress(TypeError):
                    values[name] = training.scalar(name, value)
        if values:
            self._log.add_unchecked(step, values)

    def _has_room(self, name: str) -> bool:
        if name not in self._names and len(self._names) == MAX_KEYS and not self._was_full:
            self._was_full = True
            print(
                f"The chart takes {MAX_KEYS} of a trainer's names: not {name!r}.", file=sys.stderr
            )
        if len(self._names) < MAX_KEYS:
            self._names.add(name)
        return name in self._names


def _with_split(key: str) -> str:
    """Name a Trainer's value as its own TensorBoard logs do."""
    split, _, rest = key.partition("_")
    return f"{split}/{rest}" if split in ("eval", "test") and rest else f"train/{key}"
