"""The graphical debugger on NCCL."""

from tests.gpu.support import needs_gpu, on_nccl

pytestmark = needs_gpu


def options():
    return on_nccl(2)


def test_a_backward_pass_stops_and_a_paused_step_is_whole(debugger):
    cell = debugger.begin("""
        %%distributed
        class Twice(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
            @staticmethod
            def backward(ctx, gradient):
                if rank == 1:
                    gradient = gradient.clone()  # stop
                return gradient * 2
        layer = torch.nn.Linear(1, 1, bias=False, device=device)
        torch.nn.init.zeros_(layer.weight)
        model = torch.nn.parallel.DistributedDataParallel(layer)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        for step in range(2):
            optimizer.zero_grad()
            Twice.apply(model(torch.full((1,), rank + 1.0, device=device))).sum().backward()
            optimizer.step()
        print(layer.weight.item())
    """)
    for _ in range(2):
        debugger.stops_at("rank 1: backward:7", "rank 1: <module>:15")
        values = debugger.select("rank 1: backward")["Locals, rank 1"]
        assert values["gradient"].startswith("tensor([1.], device='cuda:")
        debugger.press("continue")
    assert debugger.kernel.finish(cell).text == "[0-1] -6.0"


def test_the_stop_button_frees_a_rank_whose_gpu_waits_for_a_paused_one(debugger):
    cell = debugger.begin("""
        %%distributed
        dist.all_reduce(x := torch.ones(1, device=device))
        if rank == 1:
            x = x + 0  # stop
        dist.all_reduce(x)
        x.item()
    """)
    debugger.stops_at("rank 1: <module>:4")
    debugger.kernel.interrupt()
    assert debugger.kernel.finish(cell).error["ename"] == "KeyboardInterrupt"
    again = "%%distributed\ndist.all_reduce(y := torch.ones(1, device=device))\ny.item()"
    assert debugger.kernel.ok(again).text == "[0-1] 2.0"
