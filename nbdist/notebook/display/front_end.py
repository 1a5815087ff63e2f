"""Finds out what the front end that shows this kernel's output can do."""

import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import PurePath
from typing import Any

import psutil

from nbdist.ranksets import BadOption

_CONSOLES = {"jupyter-console", "jupyter_console"}

_has_met_vscode = False


def is_plain() -> bool:
    choice = os.environ.get("NBDIST_OUTPUT", "").strip().lower()
    if choice not in ("", "auto", "plain", "rich"):
        raise BadOption(f"NBDIST_OUTPUT={choice}: set it to plain or rich, or unset it.")
    return choice == "plain" or (choice != "rich" and _was_started_by_a_log())


def isolates_outputs() -> bool:
    """Say whether each output has a frame of its own, as in Colab, which no widget can reach."""
    return "google.colab._kernel" in sys.modules


def is_vscode(request: dict[str, Any]) -> bool:
    """Say whether VS Code sent a request, which it shows by how it names the cell."""
    global _has_met_vscode
    found = str(request.get("metadata", {}).get("cellId")).startswith("vscode-notebook-cell:")
    _has_met_vscode |= found
    return found


def has_met_vscode() -> bool:
    return _has_met_vscode


@cache
def _was_started_by_a_log() -> bool:
    """Judge the front end by its command, since the protocol does not say what it can do."""
    with suppress(psutil.Error):
        words = psutil.Process(os.getppid()).cmdline()
        programs = {PurePath(word).name for word in words[:3]}
        return bool(programs & _CONSOLES) or ("papermill" in programs and "--log-output" in words)
    return False
