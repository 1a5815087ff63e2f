"""A real JupyterLab on loopback, in the system's Chromium, driven as a user would drive it."""

import json
import os
import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import nbformat
import psutil
from playwright.sync_api import expect, sync_playwright

from tests.support import leaks

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "docmanager-extension/plugin": {"autosave": False},
}
_PATIENCE_MS = 40_000


class Lab:
    def __init__(self, folder, width=1100, height=1000, scale=1):
        self.folder = folder
        self.outside = []  # Requests that the page made to anywhere but the server. None is sent.
        self.errors = []
        with ExitStack() as stack:
            self._serve(stack)
            playwright = stack.enter_context(sync_playwright())
            browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
            stack.callback(browser.close)
            viewport = {"width": width, "height": height}
            self.page = browser.new_page(viewport=viewport, device_scale_factor=scale)
            self.page.route(lambda url: urlsplit(url).netloc != self._address, self._refuse)
            self.page.on("pageerror", lambda error: self.errors.append(error.stack))
            self.page.on("dialog", lambda dialog: dialog.accept())
            self.page.set_default_timeout(_PATIENCE_MS)
            expect.set_options(timeout=_PATIENCE_MS)
            self._stack = stack.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def create(self, name):
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        cells = [nbformat.v4.new_code_cell()]
        notebook = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})
        nbformat.write(notebook, self.folder / name)
        self.open(name)

    def open(self, name):
        self.page.goto(f"http://{self._address}/lab/tree/{name}?reset&token={self._token}")
        self.page.locator(".jp-Notebook .jp-Cell").first.wait_for()
        self._on_panel(
            "await panel.sessionContext.ready; await panel.sessionContext.session?.kernel.info"
        )
        self.page.evaluate("jupyterapp.restored.then(() => jupyterapp.shell.collapseLeft())")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def reload(self):
        """Unlike `open` it does not wait for the kernel, which may be busy."""
        self.page.reload()
        self.page.locator(".jp-Notebook .jp-Cell").first.wait_for()

    def type(self, code):
        """Put code in a new last cell, and give that cell."""
        index = self._on_panel(
            """const notebook = panel.content, cells = notebook.model.sharedModel;
            cells.addCell({cell_type: "code", source: argument, metadata: {trusted: true}});
            notebook.activeCellIndex = cells.cells.length - 1;
            await notebook.activeCell.ready;
            return notebook.activeCellIndex""",
            code,
        )
        cell = self.page.locator(".jp-Notebook .jp-Cell").nth(index)
        cell.evaluate("node => node.scrollIntoView()")
        return cell

    def begin(self, code):
        return self.start(self.type(code))

    def start(self, cell):
        """Run the last cell, which is `cell`."""
        # In one step: a while after a prompt is answered, JupyterLab returns to that cell.
        self._on_panel(
            """panel.content.activeCellIndex = panel.content.widgets.length - 1;
            void jupyterapp.commands.execute("notebook:run-cell")"""
        )
        return cell

    def finish(self, cell):
        self.page.wait_for_function(
            r"prompt => /\d/.test(prompt.textContent)",
            arg=cell.locator(".jp-InputPrompt").element_handle(),
        )
        return cell

    def run(self, code):
        return self.finish(self.begin(code))

    def press_stop(self):
        self.page.locator('.jp-NotebookPanel-toolbar [data-command$="interrupt-kernel"]').click()

    def theme(self, name):
        self.command("apputils:change-theme", {"theme": f"JupyterLab {name}"})
        expect(self.page.locator("body")).to_have_attribute(
            "data-jp-theme-name", f"JupyterLab {name}"
        )
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def show_files(self):
        """Open the file browser, as JupyterLab's default layout has it."""
        self.page.evaluate("jupyterapp.shell.activateById('filebrowser')")
        expect(self.page.locator("#filebrowser")).to_be_visible()

    def write(self, name, *sources, printed=None):
        """Open a new notebook with these cells, and give them. An earlier run has `printed`."""
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        cells = [nbformat.v4.new_code_cell(source) for source in sources]
        for count, cell in enumerate(cells if printed else [], 1):
            cell.update(
                execution_count=count, outputs=[nbformat.v4.new_output("stream", text=printed)]
            )
        notebook = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})
        nbformat.write(notebook, self.folder / name)
        self.open(name)
        return [self.page.locator(".jp-Notebook .jp-Cell").nth(at) for at in range(len(cells))]

    def rerun(self, index):
        """Run a cell that is there already, and wait for it."""
        self._on_panel(
            """panel.content.activeCellIndex = argument;
            window.ran = false;
            jupyterapp.commands.execute("notebook:run-cell").then(() => window.ran = true)""",
            index,
        )
        self.page.wait_for_function("window.ran")

    def save(self):
        self._on_panel("await panel.context.save()")

    def restart_kernel(self):
        self._on_panel("await panel.sessionContext.restartKernel()")

    def kill_kernel(self):
        """As the system does when memory runs out."""
        (kernel,) = psutil.Process(self._server.pid).children()
        kernel.kill()

    def shut_kernel_down(self):
        self._on_panel("await panel.sessionContext.shutdown()")

    def command(self, name, arguments=None):
        script = "async ([name, given]) => void await jupyterapp.commands.execute(name, given)"
        self.page.evaluate(script, [name, arguments or {}])

    def _on_panel(self, body, argument=None):
        self.page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext")
        script = f"async argument => {{ const panel = jupyterapp.shell.currentWidget; {body} }}"
        return self.page.evaluate(script, argument)

    def _refuse(self, route):
        self.outside.append(route.request.url)
        route.abort()

    def _serve(self, stack):
        home = self.folder / ".jupyter"
        for name, values in _SETTINGS.items():
            file = home / "config/lab/user-settings/@jupyterlab" / f"{name}.jupyterlab-settings"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(values))
        self._token = secrets.token_hex()
        env = {
            f"JUPYTER_{kind.upper()}_DIR": str(home / kind)
            for kind in ("config", "data", "runtime")
        }
        env |= {"JUPYTER_TOKEN": self._token, "IPYTHONDIR": str(home / "ipython")}
        command = [
            *(sys.executable, "-m", "jupyterlab", "--no-browser", "--ip=127.0.0.1", "--port=0"),
            *(["--allow-root"] if os.geteuid() == 0 else []),
            "--expose-app-in-browser",
            "--LabApp.news_url=None",
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
            "--LabApp.extension_manager=readonly",
            "--ServerApp.jpserver_extensions=jupyter_lsp=False",
        ]
        log = stack.enter_context((home / "server.log").open("w"))
        server = subprocess.Popen(command, cwd=self.folder, env=os.environ | env, stderr=log)
        self._server = server
        stack.callback(server.wait, 30)
        stack.callback(server.terminate)

        def port():
            assert server.poll() is None, (home / "server.log").read_text()
            with suppress(OSError, ValueError):
                return json.loads((home / f"runtime/jpserver-{server.pid}.json").read_text())[
                    "port"
                ]

        self._address = f"127.0.0.1:{leaks.wait_until(port, 60, 'JupyterLab to start')}"
