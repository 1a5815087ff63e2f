"""No flood of numbers or text, and no frozen writer, jams the cluster or grows without bound."""

import os
from pathlib import Path

import psutil
import pytest

from tests.long_runs.support import set_up
from tests.support.leaks import wait_until

pytestmark = pytest.mark.slow

MIB = 2**20


def peak_of(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def peaks(driver):
    """The most memory that the coordinator and rank 0 have had."""
    return peak_of(driver.session._found.record.pid), peak_of(driver.cluster.status()[0].pid)


def test_two_million_numbers_a_rank_stay_within_the_bound(start):
    driver = start()
    before = peaks(driver)
    driver.run("for i in range(2_000_000): nbdist.log(step=i, loss=1e9 if i == 77 else 1.0)")
    coordinator, rank = (now - was for now, was in zip(peaks(driver), before, strict=True))
    assert coordinator < 130 * MIB and rank < 30 * MIB  # 61 are points, and 25 NumPy.
    rows = driver.cluster.metrics()
    assert rows[-1]["step"] == 1_999_999 and sum(row["loss"] == 1e9 for row in rows) == 2


@pytest.mark.parametrize(
    "flood", ["os.system('yes | head -c 300M')", "for i in range(150): print(str(i % 9) * 10**6)"]
)
def test_a_flood_of_text_leaves_little_behind(start, flood):
    driver = start(1)
    before = peaks(driver)
    heard = driver.run(f"import os\n{flood}\nos.system('echo the end');")
    assert heard.printed[-1].endswith("the end\n")
    assert all(now - was < 150 * MIB for now, was in zip(peaks(driver), before, strict=True))
    assert os.stat(f"/proc/{driver.cluster.status()[0].pid}/fd/1").st_blocks * 512 < 4 * MIB


def test_trimming_a_ranks_file_loses_no_line(two):
    code = "import os\nfor i in range(40): os.system(f'seq {i * 30_000} {i * 30_000 + 29_999}')"
    lines = "".join(two.run(code, [0]).printed).split()
    assert lines == [*map(str, range(1_200_000))]


def test_a_restart_names_a_rank_that_froze_in_a_write(start, tmp_path):
    driver = start()
    driver.run(set_up("plain"), setup=True)
    driver.run(
        "import os, signal, nbdist.rank.checkpoint.writing as w\n"
        "if rank: w.do = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)"
    )
    frozen = psutil.Process(driver.cluster.status()[1].pid)
    driver.snapshot(folder=tmp_path / "run")
    wait_until(lambda: frozen.status() == psutil.STATUS_STOPPED)
    text = driver.restart()
    assert "was not written" in text and "rank 1 does not answer" in text
    assert "Restored model" in text and not frozen.is_running()
