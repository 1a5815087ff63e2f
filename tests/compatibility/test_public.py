"""What users may rely on. A line of public.txt can gain optional arguments, but never goes."""

import dataclasses
import enum
import inspect
from pathlib import Path

import nbdist
import nbdist.exported
from nbdist.notebook import arguments

NEVER_CALLED = nbdist.Cluster, nbdist.Document, nbdist.Job


def call(name, function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def describe(name, item):
    if inspect.isfunction(item):
        yield call(name, item)
    elif isinstance(item, enum.EnumType):
        yield f"{name}: {' '.join(item.__members__)}"
    elif dataclasses.is_dataclass(item) and item not in NEVER_CALLED:
        yield f"{name}: {' '.join(field.name for field in dataclasses.fields(item))}"
    elif inspect.isclass(item):
        yield name if item in NEVER_CALLED else call(name, item)
        for member, value in vars(item).items():
            if not member.startswith("_"):
                yield from describe(f"{name}.{member}", value)


def surface():
    for module in (nbdist, nbdist.comm, nbdist.roles, nbdist.exported):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    for parser in (arguments.cell_parser(), *arguments.dist_parser().commands.values()):
        words = [" ".join(action.option_strings) or action.dest for action in parser._actions]
        yield " ".join([parser.prog, *words])


def test_the_public_surface_changes_only_on_purpose():
    assert list(surface()) == (Path(__file__).parents[1] / "public.txt").read_text().splitlines()
