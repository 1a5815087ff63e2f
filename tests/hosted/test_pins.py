"""nbdist among the packages that Colab and Kaggle pin. The services themselves are not tested."""

import html

import pytest
from playwright.sync_api import expect, sync_playwright

import nbdist
from tests.display.lab import CHROMIUM, QUIET
from tests.hosted.conftest import openmp_file, packages
from tests.support.leaks import wait_until

pytestmark = [pytest.mark.hosted, pytest.mark.timeout(300)]

SET_UP = """%%distributed --setup
from torch.distributed.fsdp import fully_shard
def build():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
model, alone, step = {}(build()), build(), 0
opt, alone_opt = (torch.optim.Adam(each.parameters(), 0.01) for each in (model, alone))
def train(model, opt, rows):
    batch = torch.randn(4, 4, generator=torch.Generator().manual_seed(step))
    loss = model(batch[rows]).square().mean()
    opt.zero_grad(); loss.backward(); opt.step()
    return loss"""
STEP = "train(alone, alone_opt, slice(4)); loss = train(model, opt, slice(rank, 4, 2)); step += 1"
AGREE = "%%distributed\nx = torch.ones(1, 4); torch.allclose(model(x), alone(x), atol=1e-5)"
DDP = "torch.nn.parallel.DistributedDataParallel"


def test_installing_moves_nothing(installing):
    before = installing[1]
    assert {"torch==2.10.0", "ipykernel==6.17.1", "ipyparallel==8.8.0"} <= before
    assert not any(line.startswith("comm==") for line in before)
    assert packages() == before | {f"nbdist=={nbdist.__version__}"}


@pytest.mark.parametrize("wrapper", [DDP, "fully_shard"])
def test_training_goes_on_after_a_diagnosis(nb, wrapper):
    nb.ok(SET_UP.format(wrapper))
    nb.ok(f"%%distributed\nwhile step < 3: {STEP}")
    error = nb.run("%%distributed\nif rank == 0: dist.all_reduce(torch.ones(2))").error
    assert error["ename"] == "MismatchError" and "rank 1" in error["evalue"]
    error = nb.run("%%distributed\n1 / rank; dist.barrier()").error
    assert error["ename"] == "RankError" and "ZeroDivisionError" in error["evalue"]
    nb.ok(f"%%distributed\nwhile step < 6: {STEP}")
    assert nb.ok(AGREE).text == "[0-1] True"
    assert "over native" in nb.ok("%dist status").text


def test_a_background_job_is_visited_and_survives_a_death(nb):
    nb.ok("%dist restart")
    nb.ok(SET_UP.format("fully_shard"))
    nb.ok("%dist snapshot model opt alone alone_opt step")
    loop = f"while step < 5 or not os.path.exists('enough'): {STEP}; nbdist.log(loss=loss)"
    job = nb.ok(f"%%distributed --background --restarts 1\nimport os\n{loop}")
    assert nb.ok("%%distributed\nstep > 0").text == "[0-1] True"
    nb.ok("import nbdist, os; os.kill(nbdist.current().status()[1].pid, 9)")
    nb.until(lambda: "Restart 1 of 1" in job.text)
    (nb.folder / "enough").touch()
    nb.ok("%dist wait")
    nb.until(lambda: any("loss by step" in picture for picture in job.shown("text/html")))
    assert nb.ok(AGREE).text == "[0-1] True"
    nb.ok("%dist snapshot --off")


def test_a_snapshot_on_disk_restores_new_ranks(nb):
    nb.ok("%%distributed\nkept = torch.arange(3) + rank")
    nb.ok("%dist snapshot kept --dir saved")
    nb.ok("%dist snapshot --off")
    nb.ok("%dist restart")
    nb.ok("%dist restore --dir saved")
    assert nb.ok("%%distributed\n(kept - rank).tolist()").text == "[0-1] [0, 1, 2]"


def test_the_stop_button(nb):
    nb.ok(SET_UP.format(DDP))
    cell = nb.begin(f"%%distributed\nwhile True:\n  {STEP}\n  if step == 3: print('training')")
    nb.until(lambda: "training" in cell.text)
    nb.interrupt()
    assert nb.finish(cell).error["ename"] == "KeyboardInterrupt"
    assert nb.ok("%%distributed\nstep > 2").text == "[0-1] True"


def test_autoreload(nb):
    nb.ok("%load_ext autoreload\n%autoreload 2")
    for value in (1, 22):
        (nb.folder / "edited.py").write_text(f"def f(): return {value}")
        assert nb.ok("%%distributed\nfrom edited import f\nf()").text == f"[0-1] {value}"
    nb.ok("%autoreload 0")


def test_tab_and_help_on_both_sides(nb):
    nb.ok("here_only = 1")
    for code, word in (("%%distributed\nworld_s", "world_size"), ("here_o", "here_only")):
        assert word in nb.reply(nb.client.complete(code))["matches"]
    reply = nb.reply(nb.client.inspect("%%distributed\ndist.barrier"))
    assert "Synchronize all processes" in reply["data"]["text/plain"]


def test_an_engine_has_no_connection_without_encryption(nb):
    code = """%%distributed
import zmq
kernel = get_ipython().kernel
{s.mechanism == zmq.CURVE for s in (kernel.shell_stream.socket, kernel.iopub_socket.socket)}"""
    assert nb.ok(code).text == "[0-1] {True}"


@pytest.mark.parametrize("nb", ["colab", "kaggle", "ipywidgets 8.0"], indirect=True)
def test_a_ranks_widgets(nb):
    code = """%%distributed -r 0
import ipywidgets
out, slider = ipywidgets.Output(), ipywidgets.IntSlider()
display(slider)
with out: print("captured")
print(out.outputs[0]["text"].strip().upper())"""
    cell = nb.ok(code)
    assert "CAPTURED" in cell.text and "captured" not in cell.text
    (view,) = cell.shown("application/vnd.jupyter.widget-view+json")
    assert view["model_id"] in {message["content"]["comm_id"] for message in cell.comms}
    moved = {"method": "update", "state": {"value": 7}, "buffer_paths": []}
    message = nb.client.session.msg("comm_msg", {"comm_id": view["model_id"], "data": moved})
    nb.client.shell_channel.send(message)
    assert nb.ok("%%distributed -r 0\nslider.value").text == "[0] 7"
    nb.ok("%%distributed -r 0\nslider.close()")


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")
@pytest.mark.parametrize("nb", ["colab"], indirect=True)
def test_each_display_stands_alone_in_a_frame_with_no_script(nb):
    dashboard = nb.ok("%dist status")
    code = "x = torch.tensor([1.0, 0]) / torch.tensor([1, 1 - rank]); dist.all_reduce(x[:1])"
    cells = {
        "all_reduce": nb.ok(f"%%distributed --trace\n{code}"),
        "NaN": nb.ok("%dist show x"),
        "accuracy": nb.ok("%%distributed\nfor n in range(9): nbdist.log(accuracy=n / 9)"),
        "dead": dashboard,
    }
    nb.ok("import nbdist, os; os.kill(nbdist.current().status()[1].pid, 9)")
    nb.until(lambda: "dead" in dashboard.text)  # With no widget, it is still kept up to date.
    assert not any(cell.comms for cell in cells.values())
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET).new_page()
        for fact, cell in cells.items():
            source = html.escape(cell.shown("text/html")[-1])
            page.set_content(f'<iframe sandbox width=800 height=600 srcdoc="{source}"></iframe>')
            view = page.frame_locator("iframe").locator(".nbdist")
            expect(view).to_contain_text(fact, use_inner_text=True)
            expect(view).to_have_css("font-size", "13px")
            assert fact in cell.text
    nb.ok("%dist restart")


def test_llvms_openmp_leaves_nothing(nb):
    nb.ok("%%distributed\ntorch.ones(500, 500) @ torch.ones(500, 500)")
    pids = nb.ok("import nbdist; print(*(rank.pid for rank in nbdist.current().status()))").text
    files = [openmp_file(pid) for pid in pids.split()]
    assert [file.exists() for file in files] == [True, True]
    nb.ok("%dist restart")
    wait_until(lambda: not any(file.exists() for file in files), 5, "their files to go")
