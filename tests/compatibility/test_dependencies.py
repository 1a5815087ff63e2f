import ast
import re
import sys
import tomllib
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_package_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    requirements = [*project["dependencies"], *extras["mpi"], *extras["tensorboard"]]
    declared = {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in requirements}
    imported = set()
    for file in (ROOT / "nbdist").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    providers = metadata.packages_distributions()
    others = imported - sys.stdlib_module_names - {"nbdist", "annotationlib"}  # Python 3.14's.
    others -= {"pydevd", "_pydevd_bundle"}  # debugpy holds these.
    assert {providers[name][0].lower() for name in others} - declared == set()
