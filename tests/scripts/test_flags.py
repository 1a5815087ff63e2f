"""`nbdist run` takes each of torchrun's flags, and refuses by name what it cannot honour."""

import os

import pytest
from torch.distributed.argparse_util import check_env, env
from torch.distributed.run import get_args_parser

from nbdist import cli
from nbdist.protocol.options import Rendezvous
from nbdist.scripts import flags, plan

THEIRS = [
    each for each in get_args_parser()._actions if each.option_strings and each.dest != "help"
]


@pytest.fixture(autouse=True)
def with_a_script(tmp_path, monkeypatch):
    (tmp_path / "train.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))


def options_of(line):
    return plan.cluster_options(flags.read([*line.split(), "train.py"]))


@pytest.mark.newest
@pytest.mark.parametrize("theirs", THEIRS, ids=lambda each: each.dest)
def test_each_flag_has_its_spellings_and_its_variable(theirs):
    is_switch = theirs.nargs == 0
    value = next(iter(theirs.choices or ["1"]))
    os.environ[f"PET_{theirs.dest.upper()}"] = value
    from_variable = getattr(flags.Parser().parse_args([]), theirs.dest)
    del os.environ[f"PET_{theirs.dest.upper()}"]
    for spelling in theirs.option_strings:
        own, argv = (parser := flags.Parser()).split([spelling, *[value] * (not is_switch), "a.py"])
        given = parser.parse_args(own)
        assert argv == ["a.py"]
        assert (found := getattr(given, theirs.dest)) in (True, 1, value)
        assert (from_variable == found) == isinstance(theirs, env | check_env)


def test_the_scripts_arguments_are_its_own():
    theirs = ["train.py", "--n", "-m", "--name=x", "--", "-h"]
    read = flags.read(["--nproc", "2", "-r3", "--launcher-arg", "-F", "-m", "--", *theirs])
    assert (read.nproc_per_node, read.redirects, read.launcher_args) == ("2", "3", ["-F"])
    assert (read.module, read.name, read.argv) == (True, None, tuple(theirs))


def test_a_flag_outranks_its_variable():
    os.environ |= {"PET_NPROC_PER_NODE": "3", "PET_MAX_RESTARTS": "2"}
    options = options_of("--nproc_per_node 4")
    assert (options.n, options.script.max_attempt) == (4, 2)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "--nnodes 2 --node_rank 1 --master_addr a --nproc_per_node gpu",
            Rendezvous(2, "a", 29500, "none", 1, None, 600),
        ),
        (
            "--nnodes=3:3 --rdzv-backend=c10d --rdzv-endpoint=a --rdzv-id=7 --node-rank=2 "
            "--rdzv-conf=join_timeout=9,is_host=0",
            Rendezvous(3, "a", 29400, "7", None, 1, 9, is_host=False),
        ),
        ("--standalone --nnodes=1 --rdzv-endpoint=a:1", None),
        ("--rdzv-backend=c10d --rdzv-endpoint=localhost:0", None),
    ],
)
def test_where_nodes_meet(line, expected):
    assert options_of(line).rendezvous == expected


def test_a_launcher_gets_torchruns_counts():
    assert options_of("--launcher ssh --hosts a,b --nproc-per-node 3").hosts == (("a", 3), ("b", 3))
    slurm = options_of("--launcher slurm --nnodes 2 --nproc-per-node 4")
    assert (slurm.n, slurm.launcher_args) == (8, ("--nodes=2",))


@pytest.mark.parametrize(
    "line",
    [
        "--no-python",
        "--virtual-local-rank",
        "--numa-binding node",
        "--logs-specs mine",
        "--event-log-handler console",
        "--rdzv-backend etcd",
        "--rdzv-conf protocol=https",
        "--rdzv-backend c10d --nnodes 2",
        "--nnodes 1:4",
        "--nnodes 0",
        "--nnodes 3 --launcher ssh --hosts a,b",
        "--node-rank 2 --nnodes 2",
        "--node-rank 1 --launcher mpi",
        "--nproc-per-node xpu",
        "--nproc-per-node 0",
        "--nproc-per-node 100000",
        "--master-port 70000",
        "--max-restarts -1",
        "--restarts -1",
        "--tee 4",
        "--local-ranks-filter a",
        "--log-dir train.py",
        "--signals-to-handle SIGALRM",
        "--shutdown-timeout nan",
        "--snapshot-every 5",
        "--snapshot-dir s3://bucket",
        "--start-method spawn --run-path",
        "--stay-open",
        "--standalone --nnodes 2",
    ],
)
def test_a_refusal_names_its_flag(line, capfd):
    assert cli.main(["run", *line.split(), "train.py"]) == 1
    assert capfd.readouterr().err.startswith(f"nbdist run: {line.split()[0]}")


@pytest.mark.parametrize(
    ("variable", "said"),
    [("PET_NO_PYTHON", "--no-python"), ("PYTHON_EXEC", "PYTHON_EXEC=1"), ("PET_MODULE", "x")],
)
def test_a_variable_is_refused_as_its_flag_is(variable, said, capfd):
    os.environ[variable] = "x" if said == "x" else "1"
    assert cli.main(["run", "train.py"]) == 1
    assert said in capfd.readouterr().err


def test_a_missing_script_is_named(capfd):
    assert [cli.main(["run", *words]) for words in (["trian.py"], [])] == [1, 1]
    assert "There is no file trian.py" in (said := capfd.readouterr().err)
    assert "Name a script" in said
