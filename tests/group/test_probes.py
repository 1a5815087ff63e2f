"""Each private name that nbdist uses has a probe, and without that name nbdist fails closed."""

import ast
import importlib.util
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import nbdist
from nbdist import probes
from nbdist.doctor import machine
from nbdist.group import torch_internals
from nbdist.group.after_import import after_import
from nbdist.group.transports.nccl_backend import WITHOUT_WATCHDOG

PACKAGE = Path(nbdist.__file__).parent
NAMED_TUPLES = {"_replace", "_asdict", "_fields"}  # Public, despite their look.
# For displays, launchers and the debugger, where an AttributeError ends only what meets it.
UNGUARDED = {"widget_internals.py", "ipyparallel_internals.py", "progress_bars.py", "shell.py"}
UNGUARDED |= {"stand_ins.py", "errors.py", "adapter.py"}


@pytest.mark.slow
def test_every_probe_holds():
    failed = subprocess.check_output([sys.executable, "-m", "nbdist.agent.checkup"], text=True)
    assert json.loads(failed.splitlines()[-1])["failed_probes"] == []
    assert [each.notice() for each in probes.check(on_gpu=dist.is_nccl_available())] == []


def test_every_private_name_on_a_rank_has_a_probe():
    declared = {
        word
        for probe in probes.ALL
        for module, names in probe.needs.items()
        for word in re.findall(r"\w+", f"{module} {names}")
    }
    own, used = set(), {}
    for file in PACKAGE.rglob("*.py"):
        is_ranks = file.parts[len(PACKAGE.parts)] not in ("notebook", "client", "coordinator")
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Attribute):
                if getattr(node.value, "id", "") == "self" and isinstance(node.ctx, ast.Store):
                    own.add(node.attr)
                elif getattr(node.value, "id", "") != "self" and is_ranks:
                    used.setdefault(node.attr, set()).add(file.name)
            elif isinstance(node, ast.ImportFrom) and not node.module.startswith("nbdist"):
                for word in [*node.module.split("."), *(alias.name for alias in node.names)]:
                    used.setdefault(word, set()).add(file.name)
            elif isinstance(node, ast.FunctionDef) and file.name != "reconfigurable.py":
                own.add(node.name)
    private = {name for name in used if re.fullmatch(r"_[a-zA-Z]\w*", name)} - NAMED_TUPLES
    unprobed = {name: used[name] - UNGUARDED for name in private - declared - own}
    assert {name: files for name, files in unprobed.items() if files} == {}


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.long
def test_without_each_name_in_turn():
    done = subprocess.run(
        [sys.executable, "-m", "tests.group.without"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    outcomes = json.loads(done.stdout.splitlines()[-1])
    assert len(outcomes) > 140
    assert {name: outcome for name, outcome in outcomes.items() if outcome != "closed"} == {}


@pytest.fixture
def without(tmp_path):
    """The environment of processes whose torch has this private name under another."""

    def env(module, owner, name):
        code = f"import {module}; from tests.group.without import rename; rename({owner}, {name!r})"
        (tmp_path / "sitecustomize.py").write_text(code)
        return {"PYTHONPATH": f"{tmp_path}:{PACKAGE.parent}"}

    return env


@pytest.mark.slow
def test_a_missing_safeguard_is_shown_and_its_model_refuses(without, capsys, monkeypatch):
    env = without("torch", "torch.nn.parallel.DistributedDataParallel", "_has_rebuilt_buckets")
    notice = "DDP models cannot be checked or repaired"
    with nbdist.start(2, device="cpu", env=env) as cluster:
        assert notice in capsys.readouterr().err
        assert all("_has_rebuilt_buckets is missing" in rank.note for rank in cluster.status())
        wrap = "model = torch.nn.parallel.DistributedDataParallel(net)\n"
        step = "model(torch.ones(4)).sum().backward(); optimizer.step()"
        cluster.run("net = torch.nn.Linear(4, 1); optimizer = torch.optim.SGD(net.parameters())")
        cluster.run(wrap + step)
        with pytest.raises(nbdist.RankError, match="`model` could not be checked on ranks 0-1"):
            cluster.run(f"assert rank == 0\n{step}")
        for code in (step, "optimizer.step()"):
            with pytest.raises(nbdist.RankError, match="might train on wrong gradients"):
                cluster.run(code)
        cluster.run("with torch.no_grad(): model.module(torch.ones(4))\nmodel.state_dict();")
        cluster.run(f"del model\n{wrap}{step}")
    monkeypatch.setenv("PYTHONPATH", env["PYTHONPATH"])
    assert any(notice in each.text and each.remedy for each in machine.examine(60)[1])


@pytest.mark.slow
def test_a_missing_essential_is_named_by_the_start(without):
    env = without("torch", "torch.distributed.distributed_c10d", "_find_pg_by_ranks_and_tag")
    with pytest.raises(nbdist.StartError, match=r"_find_pg_by_ranks_and_tag is missing\. Upgrade"):
        nbdist.start(2, device="cpu", env=env)


def test_a_watch_survives_a_search_and_an_interrupted_import(tmp_path, monkeypatch):
    (tmp_path / "slow_library.py").write_text("import os\nif os.environ.pop('STOP', 0): 1 / 0")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setenv("STOP", "1")
    seen = []
    after_import("slow_library", seen.append)
    assert importlib.util.find_spec("slow_library")
    with pytest.raises(ZeroDivisionError):
        importlib.import_module("slow_library")
    assert [importlib.import_module("slow_library")] == seen == [sys.modules.pop("slow_library")]


def test_the_arguments_that_we_read_by_name():
    parameters = inspect.signature(dist.distributed_c10d._new_process_group_helper).parameters
    read = {"backend", "group_name", "global_ranks_in_group", "pg_tag", "timeout", "group_desc"}
    assert {*read, "backend_options", "device_id"} <= parameters.keys()


@pytest.mark.parametrize("name", torch_internals._NAMES_BEFORE_2_13)
def test_a_stock_method_has_one_of_its_names(name):
    assert callable(torch_internals.stock_method(dist.ProcessGroup, name))


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("ipyparallel.cluster.launcher", "MPILauncher._start_waiting"),
        ("ipyparallel.cluster.launcher", "MPILauncher._popen_process"),
        ("ipywidgets.widgets.widget", "_put_buffers"),
    ],
)
def test_a_name_that_only_the_notebook_or_the_coordinator_uses(module, name):
    owner, _, last = name.rpartition(".")
    module = importlib.import_module(module)
    assert hasattr(getattr(module, owner) if owner else module, last)


@pytest.mark.gpu
@pytest.mark.skipif(not dist.is_nccl_available(), reason="needs torch's CUDA build, but no GPU")
def test_torch_reads_the_settings_that_disarm_its_watchdog():
    library = (Path(torch.__file__).parent / "lib" / "libtorch_cuda.so").read_bytes()
    missing = {name for name in WITHOUT_WATCHDOG if name.encode() not in library}
    assert missing <= {"TORCH_NCCL_RETHROW_CUDA_ERRORS"}  # Only the old backend has that one.
    assert probes.check(on_gpu=True) == []
