"""`--sync`: what is read, what a host writes, and ranks on hosts that cannot see the folder."""

import os
import shlex
import shutil
import subprocess

import pytest

import nbdist
from nbdist import DistributedError, RankError
from nbdist.agent.syncing import write
from nbdist.client import syncing
from nbdist.protocol.syncing import MAX_BYTES, MAX_FILES, PREFIX, File, Write
from nbdist.ranksets import BadOption
from tests.faults.healthy import fails
from tests.support.kernel import Kernel


def make(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def git(folder, *words):
    subprocess.run(["git", *words], cwd=folder, check=True, capture_output=True)


def names(folder):
    return sorted(name.partition("/")[2] for name in syncing._changes(str(folder), {}))


@pytest.mark.parametrize("repository", [None, ".", ".."])
def test_what_git_ignores_is_skipped(tmp_path, repository):
    kept = {".gitignore": "data/\r\n*.pt\r\n!small.pt\r\n", "small.pt": "", "é 'x'/a\nb.py": ""}
    skipped = ["data/big", "deep/model.pt", "__pycache__/a.pyc", "deep/work.ipynb"]
    folder = make(tmp_path / "src", kept | dict.fromkeys(skipped, ""))
    if repository:
        git(folder / repository, "init")
    assert names(folder) == sorted(kept)


def test_links_and_repositories_within_are_followed(tmp_path):
    folder = make(tmp_path / "src", {"gone.py": "", "vendor/a.py": "", "vendor/.gitignore": "b"})
    make(tmp_path, {"elsewhere/c.py": "", "src/vendor/b": ""})
    git(folder, "init")
    git(folder, "add", "gone.py")
    git(folder / "vendor", "init")
    (folder / "gone.py").unlink()
    for name, target in {"linked": "../elsewhere", "loop": ".", "broken": "nowhere"}.items():
        (folder / name).symlink_to(target)
    assert names(folder) == ["linked/c.py", "vendor/.gitignore", "vendor/a.py"]


def test_only_changes_are_read(tmp_path):
    folder = make(tmp_path / "src", {"a.py": "1", "b.py": "1", "c.py": "1"})
    held = {name: file.stamp for name, file in syncing._changes(str(folder), {}).items()}
    assert syncing._changes(str(folder), held) == {}
    (folder / "a.py").write_text("22")
    (folder / "b.py").unlink()
    changes = syncing._changes(str(folder), held)
    assert {n: f and f.content for n, f in changes.items()} == {"src/a.py": b"22", "src/b.py": None}


def test_a_folder_past_a_limit_is_refused_by_what_fills_it(tmp_path):
    folder = make(tmp_path / "src", {"a.py": "", "runs/last.pt": ""})
    os.truncate(folder / "runs/last.pt", MAX_BYTES + 1)
    with pytest.raises(BadOption, match=r"more than 20 MiB, with 'runs'.*\.gitignore"):
        names(folder)
    make(folder, {".gitignore": "runs"} | {f"images/{n}": "" for n in range(MAX_FILES)})
    with pytest.raises(BadOption, match="more than 5,000 files, with 'images'"):
        names(folder)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sync": "nowhere", "launcher": "mpi"}, "nowhere': there is no such folder"),
        ({"sync": ".", "launcher": "mpi"}, "it has no files"),
        ({"sync": "/", "launcher": "mpi"}, "name the folder of your modules"),
        ({"sync": "."}, "`sync` needs `launcher='ssh'`"),
    ],
)
def test_a_bad_folder_is_refused(tmp_path, monkeypatch, options, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BadOption, match=words):
        nbdist.start(2, **options)


@pytest.mark.parametrize(
    ("files", "directory", "path", "places"),
    [
        (["a.py"], "elsewhere", [""], ["mine"]),
        (["__init__.py"], "elsewhere", [""], ["."]),
        (["a.py"], ".", [""], [".", "mine"]),
        (["src/a.py"], "mine/notebooks", ["../src", "/usr"], ["mine/src", "mine"]),
    ],
)
def test_a_host_imports_as_the_notebook_does(tmp_path, files, directory, path, places):
    folder = make(tmp_path / "mine", dict.fromkeys(files, ""))
    found = syncing.import_path(str(folder), path, str(tmp_path / directory))
    assert found == [PREFIX + place for place in places]


def test_a_host_writes_and_deletes_only_in_its_copy(tmp_path):
    own, file = make(tmp_path / "agent", {"log": "kept"}), File((0, 0, 0, 0), False, b"new")
    assert write(own, Write(1, {"p/a/b.py": file, "p/c": file}, True)) == ""
    assert (
        write(own, Write(2, {"p/a": file, "p/c/d": file, "p/a/b.py": None, "p/c": None}, 0)) == ""
    )
    for name in ("../log", str(own / "log")):
        for change in (file, None):
            assert "leads out of" in write(own, Write(3, {name: change}, False))
    found = {str(p.relative_to(own)): p.read_text() for p in own.rglob("*") if p.is_file()}
    assert found == {"log": "kept", "synced/p/a": "new", "synced/p/c/d": "new"}


@pytest.mark.launchers
def test_imports_and_autoreload_follow_the_notebooks_folder(lab, ssh_config):
    folder = make(lab.folder / "notebook/my 'code'", {"mine.py": "def f(): return 1"})
    make(folder, {"old/__init__.py": ""})
    with Kernel(lab.folder / "notebook") as kernel:
        words = ["--launcher-arg", f"-F{ssh_config}", "--sync", folder.name]
        kernel.ok("%load_ext autoreload\n%autoreload 2")
        kernel.ok(f"%dist start --launcher ssh --hosts alpha:2,beta:1 {shlex.join(words)}")
        seen = f"import os, old; from mine import f; print(f(), os.path.exists({str(folder)!r}))"
        assert kernel.ok(f"%%distributed\n{seen}").text == "[0-2] 1 False"
        for value in (2, 3):  # Of one size, and within a second.
            make(folder, {"mine.py": f"def f(): return {value}"})
            assert kernel.ok("%%distributed\nf()").text == f"[0-2] {value}"
        shutil.rmtree(folder / "old")
        make(folder, {"new.py": "x = 7"})
        for restart in ("--ranks 2", "", "--env FRESH=agents"):
            kernel.ok(f"%dist restart {restart}")
            assert (
                kernel.ok("%%distributed\nimport new, mine; new.x, mine.f()").text == "[0-2] (7, 3)"
            )
        assert "No module named 'old'" in kernel.run("%%distributed\nimport old").traceback
        kernel.ok("%dist stop")
    lab.assert_tidy()


@pytest.mark.slow
def test_a_copy_that_fails_runs_nothing_and_is_made_again(tmp_path):
    folder = make(tmp_path / "modules", {"only_synced.py": "x = 1"})
    with nbdist.start(2, device="cpu", launcher="mpi", sync=folder) as cluster:
        cluster.run("import only_synced as m, pathlib; copy = pathlib.Path(m.__file__).parent")
        cluster.run("(copy / 'later.py').mkdir()")
        make(folder, {"later.py": "y = 2"})
        message = fails(DistributedError, cluster, "ran = True")
        assert "--sync could not copy the files to" in message and "Is a directory" in message
        cluster.run("import later; y = m.x + later.y")
        assert cluster.pull("y") == [3, 3]
        assert "'ran' is not defined" in fails(RankError, cluster, "ran")
