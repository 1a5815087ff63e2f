"""Finding the top of a loop, in each of the shapes that Python compiles one to."""

import contextlib
import sys
import textwrap

import pytest
import torch

from nbdist.rank.loop_top import LoopTop

LOOPS = {
    "range": "for step in range(99):\n    update()\n    for _ in range(3): pass\n    done += 1",
    "range on one line": "for step in range(99): update(); done += 1",
    "data on one line": "for _ in [0] * 99: update(); done += 1; step += 1",
    "while": "while step < 99:\n    step += 1\n    update()\n    done += 1",
    "while True": "while True: update(); done += 1; step += 1; assert step < 99",
    "continue": "for step in range(99):\n    update(); done += 1\n    if step: continue\n    pass",
    "long": "for step in range(99):\n    update()\n" + "    x = [step]\n" * 200 + "    done += 1",
    "handler": """while step < 99:
    with contextlib.suppress(ValueError):
        update(); raise ValueError
    done += 1; step += 1""",
    "optimisers": """def run():
    global step, done
    while step < 99:
        for optimizer in optimizers: update(0.5)
        done += 1; step += 1
run()""",
    "generator": """def steps():
    global step, done
    while step < 99:
        update(); yield
        done += 1; step += 1
for _ in steps(): pass""",
}
AROUND = [
    "try:\n{}\nexcept KeyboardInterrupt: pass",
    "with contextlib.suppress(KeyboardInterrupt):\n{}",
]


@pytest.mark.parametrize("around", AROUND, ids=["try", "with"])
@pytest.mark.parametrize("loop", LOOPS)
def test_it_is_reached_with_every_counter_moved_and_can_be_caught(loop, around):
    top, updates, tracer = LoopTop(), [], sys.gettrace()

    def stop(frame, loop_is_over):
        raise KeyboardInterrupt

    def update(part=1):
        updates.append(part)
        frames = [sys._getframe(1)]
        while frames[-1].f_back.f_code.co_filename == "cell":
            frames.append(frames[-1].f_back)
        if sum(updates) > 2:
            top.arm(frames, stop)

    optimizers = [object.__new__(torch.optim.SGD) for _ in range(2)]
    names = {"update": update, "optimizers": optimizers, "contextlib": contextlib}
    code = "step = done = 0\n" + around.format(textwrap.indent(LOOPS[loop], "    "))
    try:
        exec(compile(code, "cell", "exec"), names)
    except KeyboardInterrupt:
        pytest.fail("It got past the handler.")
    assert (names["step"], names["done"], sum(updates)) == (3, 3, 3)
    assert sys.gettrace() is tracer


def test_the_first_turn_is_seen_under_a_profiler():
    top, seen = LoopTop(), []

    def step(number):
        sys.setprofile(lambda *_: None)
        top.arm([sys._getframe(1)], lambda frame, over: seen.append(number))

    try:
        for number in range(3):
            step(number)
    finally:
        sys.setprofile(None)
        top.disarm()
    assert seen == [0, 1, 2]
