"""What a kernel keeps for a reloaded page, and what it sends to VS Code, with no browser."""

import pytest

from nbdist.notebook.display import record
from tests.support.kernel import Cell

pytestmark = pytest.mark.slow

SHOW = """from nbdist.notebook.display.output_area import Block, OutputArea, text
area, plot = OutputArea(get_ipython()), {"image/png": "AAAA", "text/plain": "plot"}
area.show([Block({"text/html": "strip"}, live=True)])
area.show([text("first"), Block({"text/html": "strip"}, live=True)])
area.show([text("first"), Block(plot, {"image/png": {"width": 9}}), text("last")])
area.show([text("first")])
area.show([text("first"), Block(plot, {"image/png": {"width": 9}}), text("last")])"""


def run(kernel, cell_id, code):
    """Run a cell that has a name, and give the contents of the messages about its displays."""
    request = kernel.client.session.msg("execute_request", {"code": code, "silent": False})
    request["metadata"]["cellId"] = cell_id
    kernel.client.shell_channel.send(request)
    displays = []
    while True:
        message = kernel.client.get_iopub_msg(timeout=60)
        if message["parent_header"].get("msg_id") != request["msg_id"]:
            continue
        if message["msg_type"].endswith("display_data"):
            displays.append(message["content"])
        if message["content"].get("execution_state") == "idle":
            assert kernel.reply(request["msg_id"])["status"] == "ok"
            return displays


def replayed(kernel):
    request = kernel.client.session.msg("kernel_info_request", {}, metadata={"nbdist": "replay"})
    kernel.client.control_channel.send(request)
    while (message := kernel.client.get_iopub_msg(timeout=60))["msg_type"] != "nbdist_replay":
        continue
    return {run["cell"]: Cell("", run["outputs"]).text for run in message["content"]["runs"]}


def test_a_replay_has_what_a_front_end_would_show(notebook):
    run(notebook, "a", "print('stale')")
    run(notebook, "a", "shown = display('old', display_id=True)")
    clears = "from IPython.display import clear_output as clear\nprint(1); clear(wait=True)"
    run(notebook, "b", f"{clears}; print(2); clear(wait=True); shown.update('new')")
    inside = "import ipywidgets\nwith ipywidgets.Output(): print('inside')\nprint('outside')"
    run(notebook, "c", inside)
    assert replayed(notebook) == {"a": "'new'", "b": "2", "c": "outside"}


def test_what_is_kept_is_bounded(notebook):
    for number in range(6):
        run(notebook, f"flood {number}", "for i in range(60): print(i, 'x' * 10**5, flush=True)")
    floods = [text for name, text in replayed(notebook).items() if name.startswith("flood")]
    assert 2 <= len(floods) <= 4
    for text in floods:
        assert len(text) < record.MAX_BYTES
        assert text.startswith("… this cell's earlier output") and "\n59 x" in text


def test_in_vscode_no_update_changes_an_outputs_metadata(notebook):
    outputs = {}
    for content in run(notebook, "vscode-notebook-cell:/a.ipynb#W0", SHOW):
        earlier = outputs.setdefault(content["transient"]["display_id"], content)
        assert content["metadata"] == earlier["metadata"]
        outputs[content["transient"]["display_id"]] = content
    shown = [(each["data"]["text/plain"], each["metadata"]) for each in outputs.values()]
    assert shown == [("first", {}), ("", {}), ("plot", {"image/png": {"width": 9}}), ("last", {})]
