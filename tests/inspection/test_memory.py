"""`%dist memory` and `%dist free` over real ranks."""

import re

import pytest

from nbdist.client.views.show import memory
from nbdist.errors import RankError

pytestmark = pytest.mark.slow

MIB = 2**20
BLOCK = "def block(mib): return torch.zeros(mib * 2**18, device=device)\n"


def largest(found):
    return {held.path: held.nbytes // MIB for held in found.largest if held.nbytes >= MIB}


def test_each_storage_is_listed_once_by_the_path_that_holds_it(four):
    four.run(f"""{BLOCK}hoard = {{"big": block(9)}}
views = [hoard["big"][:5], hoard["big"].view(2, -1)]
model = DDP(nn.Sequential(nn.Linear(1024, 2048, bias=False)).to(device))
opt = torch.optim.SGD(model.parameters(), momentum=0.9)
opt.state[model.module[0].weight]["momentum_buffer"] = block(7)
sliver = block(6)[:1]
loss = (block(5).requires_grad_() + 1).sin().sum()
closure = (lambda kept: lambda: kept)(block(4))
w = DTensor.from_local(block(3), init_device_mesh(device.type, (4,)), [Shard(0)])""")
    found = four.memory()
    assert (
        largest(found).items()
        >= {
            "hoard['big']": 9,
            "model.module[0].weight": 8,
            "opt.state[model.module[0].weight]['momentum_buffer']": 7,
            "sliver": 6,
            "loss.grad_fn, saved for backward": 5,
            "closure.<closure>.kept": 4,
            "w": 3,
        }.items()
    )
    assert not [path for path in largest(found) if path.startswith("views")]
    text = memory.document({0: found}).text()
    assert re.search(r"^sliver +6 MiB +float32\[1\].*, a view of more +0$", text, re.MULTILINE)
    assert found.process > 47 * MIB
    if found.allocated is not None:
        assert found.reserved >= found.allocated >= found.by_device["cuda:0"] >= 47 * MIB
        assert re.search("GPU tensors +Allocated +Reserved", text)


def test_free_drops_history_and_tracebacks_and_never_a_variable(four):
    four.free()
    four.run(f"{BLOCK}mine = block(5)\nmine")
    four.run("block(4)")
    with pytest.raises(RankError):
        four.run("def fail():\n    scratch = block(3)\n    1 / 0\nfail()")
    found = four.memory()
    paths = {re.sub(r"\d+", "N", path): size for path, size in largest(found).items()}
    assert (
        paths.items() >= {"mine": 5, "Out[N]": 4, "the last traceback, in fail: scratch": 3}.items()
    )
    assert found.history == 7 * MIB
    freed = four.free()
    assert [own.tensors for own in freed.values()] == [7 * MIB] * 4
    assert "7 MiB of tensors" in memory.freed(freed)
    after = four.memory()
    assert (largest(after)["mine"], after.history) == (5, 0)
    if found.allocated is not None:
        assert found.allocated - after.allocated >= 7 * MIB


def test_an_underscore_that_the_user_assigned_is_a_variable(four):
    four.run(f"{BLOCK}block(1)")
    four.run("_ = block(2)")
    four.free()
    four.run("assert _.numel() == 2**19")


def test_the_search_runs_none_of_the_users_code(four):
    four.run(f"""{BLOCK}ran = []
class Touchy(dict):
    def __getattribute__(self, name): ran.append(name); raise KeyError(name)
    def __iter__(self): ran.append("iter")
    def __repr__(self): ran.append("repr")
box = [Touchy(inner=block(2))]
box.append(box)""")
    assert largest(four.memory())["box[0]['inner']"] == 2
    assert four.pull("ran", rank=0) == []


def test_running_out_of_memory_lists_what_holds_it(four):
    four.run(f"{BLOCK}hoard = {{'big': block(32)}}")
    with pytest.raises(RankError) as raised:
        four.run("def f():\n    local = block(16)\n    torch.empty(2**46, device=device)\nf()")
    assert re.search(
        r"32 MiB  hoard\['big'\].*\n.*16 MiB  the last traceback, in f: local", str(raised.value)
    )
