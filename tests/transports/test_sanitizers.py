"""The C++ protocol under the sanitizers: see extension/tests/stress.cpp."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

EXTENSION = Path(__file__).parents[2] / "extension"
TOOLS = {**os.environ, "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("sanitizers", ["thread", "address,undefined"])
@pytest.mark.long_if(when=lambda sanitizers: sanitizers != "thread")
def test_random_programs_with_aborts_and_slow_peers(sanitizers, tmp_path):
    for tool in ("cmake", "c++", "setarch"):
        if not shutil.which(tool, path=TOOLS["PATH"]):
            pytest.skip(f"{tool} is not installed")

    def run(*command):
        done = subprocess.run(command, env=TOOLS, capture_output=True, text=True, timeout=240)
        assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
        return done.stdout

    options = [f"-DNBDIST_SANITIZE={sanitizers}", "-DCMAKE_COMPILE_WARNING_AS_ERROR=ON"]
    run("cmake", "-S", EXTENSION, "-B", tmp_path, *options)
    run("cmake", "--build", tmp_path, "--parallel", "2")
    # Older sanitizers cannot start in the address space that newer kernels randomise.
    fixed = ["setarch", os.uname().machine, "-R"]
    if subprocess.run([*fixed, "true"], capture_output=True).returncode:
        fixed = []
    words = run(*fixed, tmp_path / "stress", "0", "300").split()
    counts = dict(zip(words[::2], map(int, words[1::2]), strict=True))
    assert counts["checked"] > 1000 and counts["refused"] > 100 and counts["aborted"] > 10
