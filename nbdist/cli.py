"""The `nbdist` command."""

import argparse
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from nbdist import __version__
from nbdist.errors import DistributedError
from nbdist.ranksets import BadOption

_ON_A_CLUSTER = {
    "status": "show how a cluster's ranks stand",
    "stacks": "show every rank's Python stack",
    "logs": "show the logs of a cluster, even one that has ended",
    "stop": "end a cluster",
}
_JUPYTEXT = re.compile(rb"\A(?:\xef\xbb\xbf)?(?:#.*\n)*?# +jupytext:")


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments and arguments[0] == "run":  # Which has a parser of its own.
        return import_module("nbdist.scripts.command").main(arguments[1:])
    parser = argparse.ArgumentParser(prog="nbdist")
    parser.add_argument("--version", action="version", version=f"nbdist {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("run", help="run a script, in place of torchrun")
    add = commands.add_parser(
        "exec", help="run code on a cluster, or visit its script"
    ).add_argument
    add("name", metavar="NAME")
    add("code", metavar="CODE", help="Python, or - to read it from standard input")
    add("--ranks", metavar="0,2-3", help="run it only on these")
    add("--timeout", type=float, metavar="S", help="stop it, or stop waiting for a safe point")
    export = commands.add_parser("export", help="write a notebook as a script")
    export.add_argument("notebook", type=Path)
    export.add_argument(
        "-o", "--output", type=Path, help="the script, or - to print it (default: NOTEBOOK.py)"
    )
    export.add_argument("-f", "--force", action="store_true", help="overwrite the script")
    export.add_argument(
        "--strict", action="store_true", help="write nothing, and fail, unless all is translated"
    )
    doctor = commands.add_parser("doctor", help="check this machine")
    doctor.add_argument(
        "--drill", action="store_true", help="cause each kind of fault, and check the recovery"
    )
    add = doctor.add_argument_group("the drill's ranks").add_argument
    add("-n", type=int, help="how many (default: one per GPU, and at least 2)")
    add("--device", choices=("auto", "cuda", "cpu"))
    add("--gpus", metavar="0,2", help="which GPUs to use")
    add("--backend", choices=("auto", "nccl", "gloo", "native"))
    add("--env", action="append", metavar="KEY=VALUE", help="set a variable on the ranks")
    commands.add_parser("list", help="show your clusters on this host")
    for name, purpose in _ON_A_CLUSTER.items():
        commands.add_parser(name, help=purpose).add_argument("name", metavar="NAME")
    commands.choices["stop"].add_argument(
        "--force", action="store_true", help="without writing its latest state"
    )
    for name in ("list", "status", "stacks"):
        commands.choices[name].add_argument("--json", action="store_true", help="for a program")
    options = parser.parse_args(arguments)
    if options.command in ("exec", "list", *_ON_A_CLUSTER):
        try:
            if options.command == "exec":
                _execute(options.name, options.code, options.ranks, options.timeout)
            else:
                print(_about_clusters(**vars(options)))
        except (BadOption, DistributedError, OSError, KeyboardInterrupt) as error:
            text = str(error).replace("%dist stop --force", "nbdist stop --force NAME")
            print(f"nbdist {options.command}: {text}", file=sys.stderr)
            return 1
        return 0
    if options.command == "doctor":
        names = ("n", "device", "gpus", "backend", "env")
        given = {name: value for name in names if (value := getattr(options, name)) is not None}
        if given and not options.drill:
            doctor.error("these options choose the drill's ranks. Add --drill.")
        module = import_module("nbdist.doctor")
        return module.run_drill(given) if options.drill else module.main()
    from nbdist.export.reading import ExportError

    try:
        _export(options.notebook, options.output, options.force, options.strict)
    except ExportError as error:
        print(f"nbdist export: {error}", file=sys.stderr)
        return 1
    return 0


def _execute(name: str, code: str, ranks: str | None, timeout: float | None) -> None:
    from nbdist import ranksets
    from nbdist.client.observer import Observer
    from nbdist.client.output.console import Console
    from nbdist.client.session import Session

    code = sys.stdin.buffer.read().decode("utf-8-sig", "replace") if code == "-" else code
    session = Session(None, Observer(), name)
    try:
        chosen = ranksets.parse(ranks, session.size, "--ranks")
        # The ranks keep their directory and import path, which are not this terminal's.
        cell = replace(session.cell(code, chosen, timeout=timeout), directory=None, path=None)
        with Console() as console:
            session.submit(cell, console)
    finally:
        session.detach()


def _about_clusters(command: str, name: str = "", force: bool = False, json: bool = False) -> str:
    from nbdist import logs
    from nbdist.client import as_json, discovery, overview, stopping
    from nbdist.client.cluster import Cluster
    from nbdist.client.observer import Observer
    from nbdist.client.session import Session
    from nbdist.protocol import registry

    class Printer(Observer):
        def say(self, text: str) -> None:
            print(text)

    if command == "list":
        return as_json.clusters() if json else overview.clusters().text()
    name = registry.checked(name)
    if command == "logs":
        if lines := logs.merged(registry.folder_of(name)):
            return "\n".join(lines)
        raise BadOption(f"No cluster named {name!r} has logs on this host. {discovery.known()}")
    session = Session(None, Observer(), name, onlooker=command != "stop")
    try:
        if command == "stop":
            stopping.save_and_stop(session, Printer(), force)
            return f"{name!r} has stopped."
        if command == "stacks":
            stacks = session.stacks()
            return as_json.stacks(name, session.size, stacks) if json else stacks.text
        if json:
            return as_json.status(session.cluster_status())
        activity = overview.activity(session.cluster_status())
        return f"{Cluster(session).dashboard()}\nState: {activity}"
    finally:
        session.detach()


def _export(notebook: Path, output: Path | None, force: bool, strict: bool) -> None:
    from nbdist.export.reading import ExportError, read_cells
    from nbdist.export.script import write_script

    cells = read_cells(notebook)
    output = output or notebook.with_suffix(".py")
    printing = str(output) == "-"
    if not printing and output.exists():
        if output.samefile(notebook):
            raise ExportError(f"{output} is the notebook itself. Give another name with -o.")
        if output.is_file() and _JUPYTEXT.search(output.read_bytes()):
            raise ExportError(
                f"{output} is a notebook of jupytext's, whose next sync would put the script in "
                "the place of its pair's cells. Give another name with -o."
            )
        if not force:
            raise ExportError(f"{output} exists. Add --force to overwrite it.")
    script = write_script(cells, notebook.name, "SCRIPT" if printing else output.name)
    for problem in script.problems:
        print(problem, file=sys.stderr)
    if strict and script.problems:
        raise ExportError("Not everything could be translated, so nothing was written.")
    data = script.text.encode(errors="backslashreplace")
    if printing:
        sys.stdout.buffer.write(data)
        return
    try:
        _write_whole(output.resolve(), data)
    except OSError as error:
        raise ExportError(f"Cannot write {output}: {error.strerror}.") from None
    print(f"Wrote {output}", file=sys.stderr)


def _write_whole(path: Path, data: bytes) -> None:
    """Write a file so that a failure leaves the old one as it was."""
    if not path.is_file():
        path.write_bytes(data)
        return
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(data)
        draft.chmod(path.stat().st_mode)
        os.replace(draft, path)
