"""Run a lesson without a browser, and print its headings and results as they come."""

import argparse
import base64
import os
import re
import sys
import textwrap
from itertools import groupby
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from nbformat import NotebookNode
from traitlets.config import Config

_COLOURS = re.compile(r"\x1b\[[\d;]*m")


class Printer:
    def __init__(self, plots: Path, lesson: str) -> None:
        self._plots, self._lesson, self._saved = plots, lesson, 0

    def headings(self, cell: NotebookNode, **_: object) -> None:
        if cell.cell_type == "markdown":
            for heading in re.findall(r"^#+ (.*)", cell.source, re.MULTILINE):
                print(f"\n{heading}", flush=True)

    def results(self, cell: NotebookNode, **_: object) -> None:
        # A kernel may send one line of a stream in two outputs. Other outputs have no name.
        for _name, outputs in groupby(cell.outputs, lambda each: each.get("name", id(each))):
            if text := _COLOURS.sub("", "".join(map(self._text, outputs))).rstrip():
                print(textwrap.indent(text, "    "), flush=True)

    def _text(self, output: NotebookNode) -> str:
        if output.output_type == "stream":
            return output.text
        if output.output_type == "error":
            return "\n".join(output.traceback)
        if "image/png" not in output.data:
            return output.data.get("text/plain", "")
        self._saved += 1
        file = self._plots / f"{self._lesson}-{self._saved}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(base64.b64decode(output.data["image/png"]))
        return f"The plot is in {file}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebook", type=Path)
    parser.add_argument(
        "--plots", type=Path, default=Path("build/plots"), help="where plots go (%(default)s)"
    )
    given = parser.parse_args()
    try:
        notebook = nbformat.read(given.notebook, as_version=4)
    except (OSError, ValueError, AttributeError, nbformat.ValidationError) as error:
        parser.error(f"{given.notebook} cannot be read as a notebook: {error}")

    # Lessons call mpiexec and torchrun, whether or not the environment is activated.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    printer = Printer(given.plots, given.notebook.stem)
    client = NotebookClient(
        notebook,
        config=Config(KernelManager=Config(transport_encryption="auto")),
        on_cell_start=printer.headings,
        on_cell_executed=printer.results,
    )
    try:
        client.execute(cwd=given.notebook.parent)
    except CellExecutionError as error:
        sys.exit(f"\n{given.notebook} stopped at the {error.ename} above.")


if __name__ == "__main__":
    main()
