"""The fork server loads torch's compiler once the first ranks run, and stays fit to fork."""

import sys

import psutil
import pytest

import nbdist
from nbdist import RankDiedError
from tests.faults.healthy import fails
from tests.gpu.support import needs_gpu
from tests.support.leaks import wait_until

pytestmark = pytest.mark.slow

# In the fork server, holds the import half way until the test lets it go on.
HOLD = """
import importlib.util, os, sys, time
from pathlib import Path

class Hold:
    def find_spec(self, name, *_):
        if name == "torch._dynamo.eval_frame" and "RANK" not in os.environ:
            Path(__file__).with_name("importing").touch()
            while not Path(__file__).with_name("go on").exists():
                time.sleep(0.01)
                importlib.util.find_spec("any_other_module")

sys.meta_path.insert(0, Hold())
"""


def has_compiler(cluster):
    return cluster.call(lambda: "torch._dynamo" in sys.modules)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_later_ranks_have_the_compiler_and_deaths_are_told_meanwhile(tmp_path, device):
    (tmp_path / "sitecustomize.py").write_text(HOLD)
    with nbdist.start(2, device=device, env={"PYTHONPATH": str(tmp_path)}) as cluster:
        assert has_compiler(cluster) == [False, False]
        first, second = (psutil.Process(rank.pid) for rank in cluster.status())
        server = first.parent()
        wait_until((tmp_path / "importing").exists)
        second.kill()
        wait_until(lambda: not second.is_running())  # Only its parent can reap it.
        (tmp_path / "go on").touch()
        assert "rank 1" in fails(RankDiedError, cluster, "pass", [1])
        assert has_compiler(cluster) == [False, True]

        cluster.restart()
        assert server.num_threads() == 1 and has_compiler(cluster) == [True, True]
        cluster.run("""weight = torch.nn.Parameter(torch.ones(2, device=device))
step = torch.compile(lambda x: (dist.all_reduce(y := x * 2), y + 1)[1], backend="eager", fullgraph=True)
weight.grad = step(weight.detach())
torch.optim.SGD([weight], lr=1).step()
assert weight.tolist() == [-4, -4]""")  # noqa: E501
