"""The globals that come along with a pushed function, over real ranks."""

import pytest

pytestmark = pytest.mark.slow

DEFINITIONS = """import torch
WIDTH, TABLE, seen = {0}, torch.full((2,), {0}), []
class Size:
    def get(self): return {0}
def helper(): return {0}
def sizes(): return WIDTH, int(TABLE[0]), Size().get(), helper(), len(seen)"""


@pytest.fixture(scope="module")
def started(notebook):
    notebook.ok("%dist start -n 2 --device cpu")
    return notebook


@pytest.fixture
def kernel(started):
    started.ok("%%distributed\nWIDTH = TABLE = seen = Size = helper = 0")
    started.ok("%%distributed\ndel WIDTH, TABLE, seen, Size, helper")
    push(started, 64)
    return started


def push(kernel, width, names="sizes"):
    kernel.ok(DEFINITIONS.format(width))
    kernel.ok(f"%dist push {names}")


def sizes(kernel):
    kernel.ok("%dist pull found=sizes()")
    return eval(kernel.ok("print(found)").text)


def test_they_follow_the_notebooks_at_each_push(kernel):
    kernel.ok("%%distributed\nalias = seen")
    for width in (256, 1024):
        push(kernel, width)
        assert sizes(kernel) == [(width, width, width, width, 0)] * 2
    kernel.ok("%%distributed\nassert alias is seen")


def test_what_a_rank_assigned_or_changed_is_its_own(kernel):
    kernel.ok("%%distributed\nif rank: WIDTH = 7; TABLE += 1; seen.append(1); helper = lambda: 8")
    push(kernel, 256)
    assert sizes(kernel) == [(256, 256, 256, 256, 0), (7, 65, 256, 8, 1)]


def test_what_was_pushed_by_name_changes_only_by_name(kernel):
    push(kernel, 64, "WIDTH")
    push(kernel, 256)
    assert sizes(kernel) == [(64, 256, 256, 256, 0)] * 2
