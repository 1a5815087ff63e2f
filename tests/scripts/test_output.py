"""A script's output goes where torchrun sends it."""

import os
import pty
import subprocess
from contextlib import suppress

import pytest

from tests.scripts.conftest import NBDIST, TORCHRUN

pytestmark = pytest.mark.slow

SPEAK = """
    import os, sys
    rank = os.environ["RANK"]
    sys.stdout.write(f"apple {rank}\\npear {rank}\\n")
    os.system(f"echo plum {rank} >&2")
"""


@pytest.mark.parametrize(
    "flags",
    [
        "--redirects 0:1,1:2",
        "--tee 3 --local_ranks_filter 1 --role learner --duplicate-stdout-filters pear,fig",
    ],
)
@pytest.mark.long_if(when=lambda flags: "--tee" not in flags)
def test_logs_are_as_torchruns(script, tmp_path, flags):
    def run(runner):
        logs = tmp_path / runner[0]
        ended = script(
            SPEAK,
            f"--log-dir={logs}",
            "--rdzv-id=job",
            "--master-port=29732",
            *flags.split(),
            runner=runner,
        ).ends()
        (own,) = logs.glob("job_*")
        files = {str(p.relative_to(own)): p.read_text() for p in own.rglob("*.log")}
        return (
            files,
            sorted(ended.out.splitlines()),
            [e for e in ended.err.split("\n") if "plum" in e],
        )

    ours = run(NBDIST)
    assert ours == run(TORCHRUN)
    assert all(ours)


def test_a_redirected_error_is_in_its_log_and_on_the_terminal(script, tmp_path):
    code = """
        from torch.distributed.elastic.multiprocessing.errors import record
        record(lambda: print("no newline", end="") or 1 / 0)()
    """
    env = {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "<${rank}> "}
    ended = script(code, "-r3", "-t", "1", "--log-dir=logs", env=env).ends(1)
    (folder,) = tmp_path.glob("logs/*/attempt_0/1")
    for text in (
        ended.err,
        (folder / "stderr.log").read_text(),
        (folder / "error.json").read_text(),
    ):
        assert "ZeroDivisionError" in text
    assert sorted(ended.out.splitlines()) == ["<0> no newline", "<1> no newline"]


def test_a_pipe_gets_every_byte_as_it_comes(script):
    running = script(
        """
        import os, sys
        if os.environ["RANK"] == "0":
            print("ready", end="")
            assert input() == "go"
            for _ in range(200):
                sys.stdout.buffer.write(bytes(range(256)) * 1024)
    """,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    assert running.process.stdout.read(5) == b"ready"
    assert running.process.communicate(b"go\n")[0] == bytes(range(256)) * 1024 * 200
    running.ends()


def test_a_terminal_is_a_terminal(script):
    ours, theirs = pty.openpty()
    script("import sys; sys.stdout.write(f'{sys.stdout.isatty()} ')", stdout=theirs).ends()
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
        while True:
            shown += terminal.read(100)
    assert shown == b"True True "
