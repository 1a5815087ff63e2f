"""Named clusters from Python and from the command: sharing them, bad input, and their ends."""

import json
import os
import pickle
import re
import signal
import stat
import subprocess
import sys
import threading

import psutil
import pytest
import torch

import nbdist
from nbdist import DistributedError, logs
from nbdist.cli import main
from nbdist.client.cluster import Cluster
from nbdist.client.observer import Observer
from nbdist.client.session import Session
from nbdist.coordinator import sockets
from nbdist.protocol import channel, registry, requests, tasks
from tests.faults.healthy import fails, press_stop, states, when
from tests.support import leaks
from tests.support.processes import processes_of

pytestmark = pytest.mark.slow

NAME = "../it's a/name $(x) é"


def client(name=NAME):
    """One of its own, where `nbdist.attach` would share this process's."""
    return Cluster(Session(None, Observer(), name))


@pytest.fixture(scope="module")
def started():
    with nbdist.start(2, device="cpu", name=NAME, env={"TOKEN": "hunter2"}) as cluster:
        cluster.run("import os, time; keep = 41")


@pytest.fixture
def cluster(started):
    with client() as cluster:
        yield cluster
        assert cluster.pull("keep") == [41, 41]


def command(capsys, *words):
    code = main(words)
    printed = capsys.readouterr()
    return code, printed.out + printed.err


def test_a_name_is_text_and_never_a_path(cluster):
    assert registry.folder_of(NAME).parent == registry.home()
    assert [*registry.home().parent.iterdir()] == [registry.home()]
    with client(" ../it's a/name $(x) e\N{COMBINING ACUTE ACCENT}\n") as same:
        assert same.pull("keep", rank=0) == 41


@pytest.mark.parametrize("name", ["", " ", "a\nb", "a\0", "-n", "x" * 65, "\ud83d", 7])
def test_what_cannot_be_a_name_is_refused(name):
    for use in (nbdist.attach, lambda name: nbdist.start(name=name)):
        with pytest.raises(ValueError, match=r"cannot name a cluster\. Give 1 to 64"):
            use(name)


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), float("inf"), "5"])
def test_a_bad_idle_timeout_is_refused(seconds):
    with pytest.raises(ValueError, match=f"idle_timeout={seconds}: give a number"):
        nbdist.start(name="never", idle_timeout=seconds)


@pytest.mark.parametrize("word", ["status", "stacks", "logs", "stop"])
def test_an_unknown_name_lists_the_known_ones(cluster, capsys, word):
    code, said = command(capsys, word, "absent")
    assert code == 1 and "No cluster named 'absent'" in said and "a/name $(x) é" in said


def test_other_options_are_refused(cluster):
    with pytest.raises(
        ValueError, match=r"2 ranks on the CPU.*another `n` and `env`.*nbdist.attach"
    ):
        nbdist.start(3, device="cpu", name=NAME)
    assert nbdist.current() is None


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"nbdist": "0.0.1"}, f"nbdist 0.0.1, but this is nbdist {nbdist.__version__}"),
        ({"python": "2.7"}, "Python 2.7, but this is Python 3"),
        ({"version": 99, "novelty": []}, "record version 99, but this is record version 1"),
    ],
)
def test_another_version_is_refused(cluster, capsys, change, said):
    file = registry.folder_of(NAME) / "record.json"
    original = file.read_text()
    file.write_text(json.dumps(json.loads(original) | change))
    try:
        for use in (nbdist.attach, lambda name: nbdist.start(name=name)):
            with pytest.raises(ValueError, match=said):
                use(NAME)
        assert said in command(capsys, "list")[1]
    finally:
        file.write_text(original)


def test_a_record_of_version_1_is_read(tmp_path):
    (tmp_path / "record.json").write_text(
        '{"name": "train", "pid": 4242, "port": 40001, "public_key": "k", "owner": null, '
        '"nbdist": "0.1.0", "python": "3.11", "version": 1}'
    )
    assert registry.read(tmp_path) == registry.Record(
        "train", 4242, 40001, "k", None, "0.1.0", "3.11"
    )


@pytest.mark.parametrize("damaged", [False, True])
def test_a_stale_record_is_cleared_and_its_process_left_alone(capsys, damaged):
    with subprocess.Popen(["sleep", "100"]) as bystander:
        folder = registry.folder_of("stale")
        os.close(registry.claim(folder))
        registry.publish(folder, registry.Record("stale", bystander.pid, 1), "key")
        if damaged:
            (folder / "record.json").write_bytes(b'{"name": "sta\xff')
        assert "No cluster named 'stale'" in command(capsys, "stop", "stale")[1]
        assert {file.name for file in folder.iterdir()} == {"lock"}
        assert bystander.poll() is None
        bystander.kill()


def test_the_folders_of_ended_clusters_are_bounded(monkeypatch, tmp_path):
    monkeypatch.setenv("NBDIST_HOME", str(tmp_path))
    held = registry.claim(registry.folder_of("alive"))
    for number in range(30):
        os.close(registry.claim(registry.folder_of(str(number))))
    assert registry.is_held(registry.folder_of("alive"))
    assert sum(path.is_dir() for path in registry.home().iterdir()) == 22
    os.close(held)


def test_without_a_usable_home_only_a_named_cluster_is_refused(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NBDIST_HOME", str(tmp_path / "file"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(ValueError, match="Set NBDIST_HOME"):
        nbdist.start(name="homeless")
    with nbdist.start(1, device="cpu") as cluster:
        assert cluster.call(int) == [0]
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_the_command_shows_a_running_cluster(cluster, capsys):
    seen = {}

    def look():
        for words in (["list"], ["status", NAME], ["stacks", NAME]):
            seen[words[0]] = command(capsys, *words)[1]
        press_stop()

    with when(lambda: states(cluster) == ["waiting", "running"], look):
        fails(KeyboardInterrupt, cluster, "time.sleep(99 * rank)\ndist.barrier()")
    assert re.search(r"é' +2 +cpu +running cell \d+ +[\d min]+s +- +1 +unused 1 h", seen["list"])
    assert re.search(r"0 +waiting .*\n1 +running", seen["status"])
    assert "[1] running" in seen["stacks"] and "time.sleep(99 * rank)" in seen["stacks"]


def test_logs_are_private_and_hold_no_key_and_no_value(cluster, capsys):
    cluster.push({"word": "hunter2"})
    fails(
        nbdist.RankError,
        cluster,
        "print(word)\nif rank: raise ValueError('hunter2')\ndist.barrier()",
    )
    capsys.readouterr()
    folder = registry.folder_of(NAME)
    ranks_key = cluster.call(lambda: sys.modules["IPython"].get_ipython().kernel.session.key)[0]
    said = command(capsys, "logs", NAME)[1]
    writers = {line.split()[2].partition("-")[0].rstrip(":") for line in said.splitlines()}
    assert writers == {"coordinator", "agent", "forkserver", "rank0", "rank1", "client"}
    assert "recovering → failed (RankError at rank 1)" in said
    assert not any(
        word in said for word in ("hunter2", registry.key_in(folder), ranks_key.decode())
    )
    assert "hunter2" not in (folder / "record.json").read_text()
    for path in (folder.parent, folder, *folder.iterdir()):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077, path


def test_a_log_is_bounded(tmp_path):
    logger = type(logs.log)("test")
    logs.start(tmp_path / "one.log", logger)
    for _ in range(500):
        logger.info("x" * 10_000)
    logs.stop(logger)
    assert logs.MAX_BYTES < sum(f.stat().st_size for f in tmp_path.iterdir()) <= 2 * logs.MAX_BYTES


def test_clients_transfers_do_not_mix(cluster):
    wrong = []

    def shuttle(name, size):
        with client() as own:
            for turn in range(8):
                value = torch.full((size,), turn)
                own.push({name: value})
                wrong.extend(name for back in own.pull(name) if not back.equal(value))
        wrong.append(None)

    threads = [threading.Thread(target=shuttle, args=(f"v{n}", 10**n)) for n in (1, 5, 6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [None] * 3


def test_a_client_that_reads_nothing_costs_bounded_memory(cluster):
    folder = registry.folder_of(NAME)
    record = registry.read(folder)
    socket = channel.dealer(registry.key_in(folder), "deaf")
    socket.rcvhwm = 1
    socket.connect(f"tcp://127.0.0.1:{record.port}")
    # At the coordinator's pace, so that what it has yet to read is not counted too.
    pace = "dist.group.WORLD.get_group_store().add('pace', 1)"
    code = f"for _ in range(400): print('x' * 2**20, flush=True); {pace}"
    flood = requests.Submit(requests.Run({0: tasks.RunCell(code, 0)}, 2))
    before = psutil.Process(record.pid).memory_info().rss
    socket.send(pickle.dumps((1, flood)))
    leaks.wait_until(lambda: states(cluster)[0] == "running")
    cluster.run("dist.barrier()")
    grown = psutil.Process(record.pid).memory_info().rss - before
    assert grown < 4 * sockets.MAX_UNREAD_BYTES
    heard = []
    while not heard or not isinstance(heard[-1], requests.Done):
        heard.append(pickle.loads(socket.recv())[1])
    socket.context.destroy(0)
    (message,) = [message for message in heard if isinstance(message, requests.Message)]
    assert "some was skipped" in message.text and heard[-1].error is None


def test_a_suspended_coordinator_hangs_no_client(cluster, capsys):
    coordinator = processes_of(NAME)[0]
    coordinator.suspend()
    try:
        assert states(cluster) == ["unresponsive"] * 2
        assert f"process {coordinator.pid} does not answer" in command(capsys, "list")[1]
        with when(lambda: cluster._session._connection._replies, press_stop):
            assert "does not answer" in fails(KeyboardInterrupt, cluster, "time.sleep(99)")
    finally:
        coordinator.resume()


def test_a_client_that_comes_as_the_cluster_ends_is_not_told_of_a_death(monkeypatch):
    ending = nbdist.start(1, device="cpu", name="ending")

    def read_just_in_time(folder, read=registry.key_in):
        key = read(folder)
        ending.stop()
        return key

    monkeypatch.setattr(registry, "key_in", read_just_in_time)
    with pytest.raises(DistributedError, match="'ending' has stopped: it was ending"):
        client("ending")


def test_two_starts_at_once_give_one_cluster_which_ends_when_unused():
    code = """import nbdist, os, sys
print(flush=True); sys.stdin.readline()
cluster = nbdist.start(1, device="cpu", name="race", idle_timeout=2)
print(cluster.call(os.getpid), flush=True); sys.stdin.read()"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    racers = [subprocess.Popen([sys.executable, "-c", code], **pipes) for _ in range(3)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.write(b"\n")
    (pids,) = {racer.stdout.readline() for racer in racers}
    processes = processes_of("race")
    assert json.loads(pids)[0] in [process.pid for process in processes]
    for racer in racers:
        racer.communicate()
    leaks.assert_all_end(processes, 10)
    assert "no client and no job for 2.0 s" in "".join(logs.merged(registry.folder_of("race")))


@pytest.mark.parametrize(
    ("end", "said"),
    [
        ("stop", "has stopped: it was asked to stop"),
        (signal.SIGTERM, "has stopped: a SIGTERM"),
        (signal.SIGKILL, "The coordinator has died"),
    ],
)
@pytest.mark.long_if(when=lambda end, **_: end != signal.SIGKILL)
def test_clients_say_how_a_cluster_ended_and_can_start_it_again(capsys, end, said):
    with nbdist.start(1, device="cpu", name="mortal") as cluster:
        processes = processes_of("mortal")
        if end == "stop":
            assert command(capsys, "stop", "mortal")[0] == 0
        else:
            processes[0].send_signal(end)
        leaks.assert_all_end(processes)
        assert said in fails(DistributedError, cluster, "pass")
        assert states(cluster) == ["dead"] and said in cluster.status()[0].note
        assert "mortal" not in command(capsys, "list")[1]
        assert "starting → ready" in command(capsys, "logs", "mortal")[1]
        cluster.restart()
        assert cluster.call(os.getenv, "WORLD_SIZE") == ["1"]
        cluster.stop()


def test_after_detaching_it_says_so(started):
    cluster = nbdist.attach(NAME)
    cluster.detach()
    assert nbdist.current() is None and repr(cluster).endswith("detached>")
    assert "Attach to it again" in fails(DistributedError, cluster, "pass")
    cluster.stop()
    assert registry.is_held(registry.folder_of(NAME))
