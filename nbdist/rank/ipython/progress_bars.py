"""tqdm's notebook bars, shown as a line of text that is rewritten.

As widgets they could not be compared across ranks, and a saved notebook would lose them.
"""

import functools
import uuid
from contextlib import nullcontext
from typing import Any

from IPython.display import display

from nbdist.group.after_import import after_import
from nbdist.rank.ipython.output import Output

_WIDTH = 20


def install(output: Output) -> None:
    after_import("tqdm.notebook", functools.partial(_patch, output))


def _patch(output: Output, module: Any) -> None:
    def send(box: Any, kind: str, data: dict[str, str]) -> None:
        transient = {"display_id": box.nbdist_display}
        output.display(kind, {"data": data, "metadata": {}, "transient": transient})

    def show(box: Any) -> None:
        if box.model_id in output.widgets.unseen:
            box.nbdist_display = uuid.uuid4().hex
            send(box, "display_data", _line(box.pbar))
        else:
            display(box._repr_mimebundle_(), raw=True)

    begin, redraw = module.tqdm_notebook.__init__, module.tqdm_notebook.display

    @functools.wraps(begin)
    def begin_unseen(bar: Any, *args: Any, **kwargs: Any) -> None:
        """Begin a bar as text, unless it is in an Output or the user will place it."""
        placed = output.widgets.capturing or not kwargs.get("display", True)
        with nullcontext() if placed else output.widgets.hiding():
            begin(bar, *args, **kwargs)
        # That is a cycle. The collector would close the queues of a loader's iterator in the bar
        # before it had told its workers to end, and then wait 5 s for each.
        if vars(bar).get("disp") == bar.display:
            del bar.disp

    @functools.wraps(redraw)
    def redraw_line(bar: Any, *args: Any, **kwargs: Any) -> None:
        redraw(bar, *args, **kwargs)
        if hasattr(box := bar.container, "nbdist_display"):
            send(box, "update_display_data", _line(bar) if box.comm else {})

    module.tqdm_notebook.disp = lambda bar, *args, **kwargs: bar.display(*args, **kwargs)
    module.TqdmHBox._ipython_display_ = show
    module.tqdm_notebook.__init__, module.tqdm_notebook.display = begin_unseen, redraw_line


def _line(bar: Any) -> dict[str, str]:
    fields = bar.format_dict | {"ncols": None, "colour": None, "ascii": False}
    if fields["total"] and not fields["bar_format"]:
        fields["bar_format"] = f"{{l_bar}}{{bar:{_WIDTH}}}{{r_bar}}"
    return {"text/plain": bar.format_meter(**fields)}
