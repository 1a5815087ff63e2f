import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


def run(*command, env=None, **options):
    """Gives what the command printed. It sees neither the checkout's modules nor any GPU."""
    env = os.environ | {"PYTHONPATH": "", "CUDA_VISIBLE_DEVICES": ""} | (env or {})
    done = subprocess.run(command, env=env, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_checkout(folder):
    """What a clone would hold once today's changes are committed: no build products."""
    listing = run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=CHECKOUT)
    for name in listing.split("\0"):
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)


class Environment:
    """An empty virtual environment that also sees the packages in `borrowed`, after its own."""

    def __init__(self, folder, borrowed):
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        self.folder, self.python = folder, folder / "bin/python"
        (packages_of(folder) / "borrowed.pth").write_text(str(borrowed))

    def install(self, requirement, *options, env=None):
        pip = sys.executable, "-m", "pip", "--python", self.python
        run(*pip, "install", *options, requirement, cwd=self.folder, env=env)


def packages_of(prefix):
    (packages,) = {path.resolve() for path in prefix.glob("lib/python*/site-packages")}
    return packages


def assert_runs_the_quick_start(prefix, folder):
    """With the nbdist that is installed in `prefix`, and no program but those beside it."""
    options = {"cwd": folder, "env": {"PATH": str(prefix / "bin")}}
    python, where = prefix / "bin/python", "import nbdist._native as own; print(own.__file__)"
    assert Path(run(python, "-c", where, **options)).is_relative_to(prefix)
    for name in ("run.py", "01_quick_start.ipynb"):
        shutil.copy(CHECKOUT / "notebooks" / name, folder)
    assert_quick_start_passed(run(python, "run.py", "01_quick_start.ipynb", **options))
    script = run(prefix / "bin/nbdist", "export", "01_quick_start.ipynb", "-o", "-", **options)
    assert "all_reduce" in script


def assert_quick_start_passed(printed):
    assert "2 ranks on the CPU, over native" in printed
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", printed)[1]) > 95
    assert printed.rstrip().endswith("The ranks have stopped.")
