import os
import re
import signal
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support.leaks import wait_until


def assert_healthy(cluster):
    size = len(cluster.status())
    cluster.run(
        "y = torch.full((3,), rank + 1.0, device=device); dist.all_reduce(y); y = y.tolist()"
    )
    assert cluster.pull("y") == [[size * (size + 1) / 2] * 3] * size
    assert cluster.pull("keep") == [41] * size


def fails(kind, cluster, code, at_fault=None, **options):
    """Gives the message of the one error that is expected."""
    with pytest.raises(kind) as caught:
        cluster.run(code, **options)
    assert type(caught.value) is kind, caught.value
    if at_fault is not None:
        assert caught.value.ranks == at_fault, caught.value
    return str(caught.value)


def remedy(message):
    """The code that a message gives to paste."""
    lines = re.findall(r"(?:with|run|catch up|steps \(.*\))[:.]\n((?:  .*\n?)+)", message)
    assert lines, message
    return textwrap.dedent("".join(lines))


def states(cluster):
    return [rank.state for rank in cluster.status()]


@contextmanager
def when(condition, action):
    """Act from another thread, once the ranks have got somewhere."""
    with ThreadPoolExecutor(1) as pool:
        acted = pool.submit(lambda: (wait_until(condition), action()))
        yield
        acted.result()


def press_stop():
    os.kill(os.getpid(), signal.SIGINT)
