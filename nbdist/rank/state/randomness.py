"""Saves and restores every global random generator's state, as plain data."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def capture(device: torch.device) -> dict[str, Any]:
    """Gives the state of Python's, NumPy's and torch's generators, and that of a GPU `device`."""
    legacy: Any = np.random.get_state(legacy=False)
    own = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in legacy["state"].items()}
    state = {
        "python": random.getstate(),
        "numpy": legacy | {"state": own},
        "torch": torch.get_rng_state().numpy().tobytes(),
    }
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device).numpy().tobytes()
    return state


def restore(state: Mapping[str, Any], device: torch.device) -> None:
    """Puts back what `capture` gave."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(_as_tensor(state["torch"]))
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(_as_tensor(state["cuda"]), device)


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
