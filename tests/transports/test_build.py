"""The package installs, and says what it lacks, without nvcc and without any compiler."""

import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

REPORT = """
import torch, torch.distributed as dist
from nbdist.group import world
from nbdist.group.transports import native
from nbdist.group.transports.base import TransportContext

(transport,) = world.join(dist.HashStore(), 0, 1).transports()
dist.all_reduce(torch.ones(1))
print(transport.name, native.has_cuda(), transport.note)
if not native.missing():
    context = TransportContext(dist.HashStore(), 0, 1, torch.device("cpu"))
    print(native.open_shared_gpu(context).note)
"""


@pytest.mark.install
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("absent", "expected"),
    [
        (
            "CUDACXX",
            "native False \nGPU data is staged through the host: nbdist was installed without nvcc",
        ),
        ("CXX", "gloo False gloo stands in for the extension: it was not built."),
    ],
    ids=["nvcc", "c++"],
)
@pytest.mark.long_if(when=lambda absent, **_: absent == "CUDACXX")
def test_a_wheel_builds_without(absent, expected, tmp_path):
    def run(*arguments, **variables):
        command, env = [sys.executable, *arguments], {**os.environ, **variables}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    project = Path(__file__).parents[2]
    run("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", project, **{absent: "/absent"})
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
    # Without `site`, an editable install cannot stand in for the wheel.
    assert run("-S", "-c", REPORT, PYTHONPATH=sysconfig.get_path("purelib")).startswith(expected)
