"""Reading and listing stacks."""

import subprocess
import sys

from nbdist.frames import OURS, listing
from nbdist.protocol.reports import Site, cell_file

# Garbage whose end releases the GIL, as a tensor's does, with a collection due at each new frame.
WATCHED = """
import gc, sys, threading, time, traceback
from nbdist import frames

class Garbage:
    def __init__(self):
        self.cycle = self
    def __del__(self):
        time.sleep(1e-4)

# Frames of two sizes, so that a stale one lies across those that come after it.
def narrow(n):
    return narrow(n - 1) if n else time.sleep(1e-5)

def wide(n):
    a = b = c = d = e = f = g = h = i = j = k = None
    return wide(n - 1) if n else time.sleep(1e-5)

def watch():
    for turn in range(2000):
        time.sleep(1e-4)
        gc.set_threshold(10**6)
        Garbage()
        gc.set_threshold(gc.get_count()[0] + turn % 12)
        with frames.of_all_threads() as innermost:
            list(traceback.walk_stack(innermost[threading.main_thread().ident]))

watcher = threading.Thread(target=watch)
watcher.start()
while watcher.is_alive():
    narrow(20), wide(20)
"""


def test_reading_a_running_threads_frames_does_not_crash_it():
    done = subprocess.run([sys.executable, "-c", WATCHED], capture_output=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_listing_keeps_the_users_lines_and_where_each_library_had_got_to():
    def library(function):
        return Site("/env/site-packages/torch/nn/module.py", 9, function)

    recursive = Site("/project/helper.py", 2, "down", "return down()")
    sites = [
        library("launcher"),
        Site(cell_file(4), 3, "<module>", "model(x)"),
        *map(library, ["outer", "call"]),
        *[recursive] * 3,
        *map(library, ["first", "second", "third"]),
        Site(f"{OURS}group/dispatch.py", 1, "run"),
    ]
    assert listing(sites, innermost=2) == [
        "  cell 4, line 3",
        "    model(x)",
        "  … torch/nn/module.py, line 9, in call",
        "  /project/helper.py, line 2, in down",
        "    return down()",
        "  … and 2 more times",
        "  … torch/nn/module.py, line 9, in second",
        "  … torch/nn/module.py, line 9, in third",
    ]
