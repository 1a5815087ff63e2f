"""The stop button ends every rank at the top of the same step."""

import re

import pytest

from tests.faults.conftest import NOT_ON_IPC
from tests.faults.healthy import fails, press_stop, states, when

EXTRAS = """scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.0)
done = step = 0
def loss_at(step): return model(batch(step, rank)).square().mean()
def finish():
    global done
    optimizer.zero_grad(); scheduler.step(); done += 1"""
LOOPS = {
    "range": "for step in range(step, 10**9):\n    loss_at(step).backward(); optimizer.step()\n"
    "    for _ in range(3): pass\n    finish()",
    "one line": "for step in range(step, 10**9): "
    "loss_at(step).backward(); optimizer.step(); finish()",
    "while": "while step < 10**9:\n    step += 1\n    loss_at(step - 1).backward()\n"
    "    optimizer.step()\n    finish()",
    "epochs": """def epoch():
    global step
    for _ in [0, 1, 2]:
        loss_at(step).backward(); optimizer.step(); finish(); step += 1
while True: epoch()""",
    "accumulation": """while True:
    for half in (0, 1):
        (loss_at(step) / 2).backward()
    optimizer.step(); finish(); step += 1""",
    "several optimisers": """
parts = [torch.optim.SGD([p], lr=0.1, momentum=0.9) for p in model.parameters()]
while True:
    loss_at(step).backward()
    for part in parts: part.step()
    finish(); step += 1""",
    "marked": """while True:
    nbdist.safe_point()
    loss_at(step).backward()
    for _ in [0]: optimizer.step()
    finish(); step += 1""",
}


@pytest.fixture(scope="module", params=NOT_ON_IPC)
def transport(request):
    return request.param


def stop_soon(cluster, code, calls=12, kind=KeyboardInterrupt):
    before = cluster.status()[0].calls
    with when(lambda: cluster.status()[0].calls > before + calls, press_stop):
        return fails(kind, cluster, code)


def assert_at_one_step(cluster, message):
    (done,) = {*cluster.pull("done"), *cluster.pull("step")}
    cluster.run("assert scheduler.last_epoch == done; tolerance = 1e-4; check(done)")
    assert message.endswith("keep their variables.") and "differ" not in message
    return done


@pytest.mark.parametrize(
    ("wrapper", "loop"), [*(("ddp", loop) for loop in LOOPS), ("fsdp", "range")]
)
def test_every_rank_stops_at_the_top_of_one_step(cluster, build, wrapper, loop):
    build(wrapper)
    cluster.run(f"{EXTRAS}\ngroup_log = dist.group.WORLD.dispatcher.log")
    message = stop_soon(cluster, LOOPS[loop])
    done = assert_at_one_step(cluster, message)
    where = f"call {done + 1} of safe_point()" if loop == "marked" else f"after step {done}"
    assert message.startswith(f"Stopped at a safe point, {where} in this cell.")
    cluster.run("assert dist.group.WORLD.dispatcher.log is group_log; parts = part = None")


def test_a_timeout_does_the_same(cluster, build):
    build()
    cluster.run(f"{EXTRAS}\nloss_at(0).backward(); optimizer.step(); finish(); step = 1")
    message = fails(TimeoutError, cluster, LOOPS["range"], timeout=0.3)
    done = assert_at_one_step(cluster, message)
    assert message.startswith(
        f"The cell ran past its 0.3 s. Stopped at a safe point, after step {done - 1} "
    )


def test_a_scaler_that_skips_steps_on_one_rank(cluster):
    code = """weight, step = torch.ones(1, device=device, requires_grad=True), 0
optimizer, scaler = torch.optim.SGD([weight], lr=0), torch.amp.GradScaler(device.type)
while True:
    dist.all_reduce(x); x.fill_(1)
    scaler.scale(weight * (float("inf") if rank and step % 2 else 1)).backward()
    scaler.step(optimizer); scaler.update(); optimizer.zero_grad(); step += 1"""
    message = stop_soon(cluster, code)
    (step,) = set(cluster.pull("step"))
    assert message.startswith(f"Stopped at a safe point, after step {step} ")
    cluster.run("del optimizer, scaler")


def test_a_loop_with_no_optimiser_can_be_marked(cluster):
    code = "total = 0\nwhile True:\n    nbdist.safe_point(); dist.barrier(); total += 1"
    message = stop_soon(cluster, code)
    call = int(re.search(r"call ([\d,]+) of", message)[1].replace(",", ""))
    assert cluster.pull("total") == [call - 1] * 2


@pytest.mark.parametrize("body", ["train(0)", "dist.all_reduce(x); x.fill_(1)"])
def test_ranks_that_catch_the_interrupt_can_save(cluster, build, body):
    build()
    stop_soon(
        cluster,
        f"""try:
    while True: {body}
except KeyboardInterrupt:
    time.sleep(1.2 * rank)
    saved = nbdist.all_gather_object(rank)""",
    )
    assert cluster.pull("saved") == [[0, 1]] * 2
    cluster.run("del saved")


def test_a_second_press_stops_at_once_and_says_what_may_be_torn(cluster, build, capsys):
    build()
    shown = []

    def is_stopping():
        shown.append(capsys.readouterr().err)
        return "Press again" in "".join(shown)

    code = "for step in range(9):\n    train(step)\n    if rank: time.sleep(1000)"
    with (
        when(is_stopping, press_stop),
        when(
            lambda: states(cluster)[0] == "waiting" and cluster.status()[1].line.endswith("line 3"),
            press_stop,
        ),
    ):
        message = fails(KeyboardInterrupt, cluster, code)
    assert message.startswith("Stopped.\n") and "This was not a safe point" in message
    cluster.run("train(1); check(2)")


def test_code_after_the_loop_stops_at_once(cluster, build):
    build()
    with when(lambda: all(r.line.endswith("line 2") for r in cluster.status()), press_stop):
        message = fails(
            KeyboardInterrupt, cluster, "for step in range(2): train(step)\ntime.sleep(99)"
        )
    assert message.startswith("Stopped.\n") and "safe point" not in message


@pytest.mark.parametrize("body", ["train(0)", "dist.barrier()"])
def test_the_cells_own_handler_is_called_once(cluster, build, body):
    build()
    code = f"""presses = []
signal.signal(signal.SIGINT, lambda *_: presses.append(1))
while not nbdist.reduce_tensor(torch.tensor(len(presses))): {body}
time.sleep(0.3)"""
    stop_soon(cluster, code)
    assert cluster.pull("presses") == [[1], [1]]


@pytest.mark.parametrize("handler", ["SIG_DFL", "SIG_IGN"])
def test_a_cell_that_gives_up_its_handler_is_stopped_and_lives(cluster, handler):
    code = f"signal.signal(signal.SIGINT, signal.{handler})\nwhile True: dist.barrier()"
    assert stop_soon(cluster, code).startswith("Stopped.\n")
