"""The private names of ipywidgets' that the notebook and the ranks touch."""

import sys
from typing import Any


def instances() -> dict[str, Any]:
    """This process's open widgets, by the ids of their comms. It does not import ipywidgets."""
    module = sys.modules.get("ipywidgets.widgets.widget")
    if module is None:
        return {}
    if hasattr(module, "_instances"):
        return module._instances
    early_8 = "_active_widgets" in vars(module.Widget)
    return module.Widget._active_widgets if early_8 else module.Widget.widgets
