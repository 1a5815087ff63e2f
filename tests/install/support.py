import os
import re
import shutil
import subprocess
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


def assert_quick_start_passed(printed):
    assert "2 ranks on the CPU, over native" in printed
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", printed)[1]) > 95
    assert printed.rstrip().endswith("The ranks have stopped.")
