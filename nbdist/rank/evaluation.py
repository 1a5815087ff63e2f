"""Evaluates an expression that the user wants only to look at."""

import random
from typing import Any

import numpy as np
import torch


def evaluate(expression: str, namespace: dict[str, Any], device: torch.device) -> Any:
    """It builds no graph, and leaves every random generator as it was."""
    code = compile(expression, "<string>", "eval")
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] * (device.type == "cuda")), torch.no_grad():
            return eval(code, dict(namespace))  # A copy, so that `:=` binds nothing.
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
