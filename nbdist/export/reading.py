"""Reads a notebook's cells, however its editor saved them."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

LEAVE_OUT_TAG = "no-export"
PARAMETERS_TAG = "parameters"  # As for papermill.


class ExportError(Exception):
    """The notebook cannot be read, or the script cannot be written."""


@dataclass(frozen=True)
class Cell:
    """Holds one cell. Its `number` counts every cell from the top, from 1."""

    number: int
    kind: str
    source: str
    left_out: bool = False
    has_parameters: bool = False


def read_cells(path: Path) -> list[Cell]:
    # Not through nbformat, which rejects the extra fields and missing ids of some editors.
    try:
        # Given bytes, json detects UTF-16 and a byte-order mark.
        document = json.loads(path.read_bytes(), strict=False)
    except OSError as error:
        raise ExportError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise ExportError(
            f"{path} is not a notebook in JSON and UTF-8 ({error}). Save it again as .ipynb."
        ) from None
    match document:
        case {"metadata": {"kernelspec": {"language": str(language)}}} if language and (
            "python" not in language.lower()
        ):
            raise ExportError(f"{path} is a notebook in {language}. Only Python can be exported.")
        case {"cells": list(cells)}:
            return [_cell(path, number, cell) for number, cell in enumerate(cells, 1)]
    raise ExportError(
        f"{path} has no list of cells. It must be a notebook of format 4: save it again in Jupyter."
    )


def _cell(path: Path, number: int, cell: object) -> Cell:
    match cell:
        case {"cell_type": "code" | "markdown" | "raw" as kind, "source": str() | list() as lines}:
            if all(isinstance(line, str) for line in lines):
                text = re.sub(r"\r+\n?", "\n", "".join(lines)).lstrip("\ufeff")
                tags = _tags(cell)
                return Cell(number, kind, text, LEAVE_OUT_TAG in tags, PARAMETERS_TAG in tags)
    raise ExportError(
        f"Cell {number} of {path} needs a cell_type of code, markdown or raw, and text as its "
        "source. Save the notebook again in Jupyter."
    )


def _tags(cell: object) -> list[object]:
    match cell:
        case {"metadata": {"tags": list(tags)}}:
            return tags
    return []
