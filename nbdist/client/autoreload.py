"""Reads the %autoreload setting of the IPython that this process runs in, if it does."""

import sys

from nbdist.protocol.tasks import Autoreload


def setting() -> Autoreload:
    """List the magics that give a rank the same setting."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    magics = shell.magics_manager.registry.get("AutoreloadMagics") if shell else None
    if magics is None:
        return ()
    reloader = magics._reloader
    adds_new_names = getattr(reloader, "autoload_obj", False)  # Since IPython 8.
    mode = reloader.enabled * (1 + reloader.check_all + adds_new_names)
    modules = [*reloader.modules, *(f"-{name}" for name in reloader.skip_modules)]
    return (("autoreload", str(mode)), *(("aimport", name) for name in modules))
