"""torch's key-value store, kept by the coordinator.

So it outlives every rank, opens no port, travels encrypted, and its waits can be aborted.
"""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch.distributed import DistStoreError, Store

from nbdist.protocol.control import StoreCall


class CoordinatorStore(Store):
    """A store whose every call is a question to the coordinator. Any thread may make one."""

    def __init__(self, ask: Callable[[StoreCall, float | None], Any]) -> None:
        super().__init__()
        self._ask_coordinator = ask

    def _ask(self, operation: str, *arguments: object, seconds: float | None = None) -> Any:
        return self._ask_coordinator(StoreCall(operation, arguments), seconds)

    def set(self, key: str, value: Any) -> None:
        self._ask("set", key, _encoded(value))

    def get(self, key: str) -> bytes:
        return self.multi_get([key])[0]

    def multi_get(self, keys: list[str]) -> list[bytes]:
        return self._ask("get", keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        try:
            self._ask("get", keys, seconds=timeout.total_seconds() if timeout else None)
        except TimeoutError:
            raise DistStoreError(f"Nobody set {keys} within {timeout}.") from None

    def add(self, key: str, value: int) -> int:
        return self._ask("add", key, value)

    def check(self, keys: list[str]) -> bool:
        return self._ask("check", keys)

    def compare_set(self, key: str, expected_value: Any, desired_value: Any) -> bytes:
        return self._ask("compare_set", key, _encoded(expected_value), _encoded(desired_value))

    def delete_key(self, key: str) -> bool:
        return self._ask("delete", key)

    def num_keys(self) -> int:
        return self._ask("count")

    deleteKey, getNumKeys = delete_key, num_keys  # The names by which C++ calls them.

    def clone(self) -> Store:
        return self


def _encoded(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)
