"""A real code-server on loopback, with Microsoft's extensions, driven in the system's Chromium.

`make setup-vscode` builds them into build/vscode. Nothing that they ask of the network is sent.
"""

import json
import os
import re
import secrets
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import nbformat
import psutil
from playwright.sync_api import expect, sync_playwright

from tests.display.lab import CHROMIUM, QUIET
from tests.support import leaks

BUILT = Path(__file__).parents[2] / "build/vscode"
EXTENSIONS = ("vscode-jupyter", "vscode-notebook-renderers", "vscode-python")
_SETTINGS = {
    "chat.disableAIFeatures": True,
    "extensions.autoCheckUpdates": False,
    "files.autoSave": "off",
    "jupyter.askForKernelRestart": False,
    "jupyter.experiments.enabled": False,
    "python.defaultInterpreterPath": sys.executable,
    "python.experiments.enabled": False,
    "python.languageServer": "None",
    "remote.autoForwardPorts": False,
    "telemetry.telemetryLevel": "off",
    "workbench.secondarySideBar.defaultVisibility": "hidden",
    "workbench.startupEditor": "none",
}
_NEW_CELL = ["notebook.focusBottom", "notebook.cell.insertCodeCellBelow"]
_KEYS = [{"key": "f6", "command": "runCommands", "args": {"commands": _NEW_CELL}}]
_KEYS += [{"key": "f7", "command": "notebook.centerActiveCell"}]
_PATIENCE_MS = 90_000


class Editor:
    def __init__(self, folder, width=1100, height=1000):
        self.folder = folder / "work"
        self.folder.mkdir()
        with ExitStack() as stack:
            self._serve(stack, folder)
            playwright = stack.enter_context(sync_playwright())
            offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
            flags = [*QUIET, offline, "--no-proxy-server"]
            browser = playwright.chromium.launch(executable_path=CHROMIUM, args=flags)
            stack.callback(browser.close)
            self.page = browser.new_page(viewport={"width": width, "height": height})
            self.page.on("dialog", lambda dialog: dialog.accept())
            self.page.set_default_timeout(_PATIENCE_MS)
            expect.set_options(timeout=_PATIENCE_MS)
            self.page.request.post(f"{self._address}/login", form={"password": self._password})
            self._stack = stack.pop_all()
        # All of a notebook's outputs are in this one frame, which lies over its cells.
        self.outputs = self.page.frame_locator("iframe.webview").frame_locator("#active-frame")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def create(self, name):
        """Open a new notebook, with the tests' own Python as its kernel."""
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell()])
        nbformat.write(notebook, self.folder / name)
        self._last = 0
        self.page.goto(f"{self._address}/?folder={self.folder}")
        self.page.get_by_role("treeitem", name=name).wait_for()
        self.command("Create: New Jupyter Notebook")  # Until it can, a notebook opens as JSON.
        self.page.locator(".code-cell-row").wait_for()
        self.command("View: Revert and Close Editor")
        self.page.get_by_role("treeitem", name=name).dblclick()
        self.page.get_by_role("button", name="Select Kernel").click()
        self.choose("Python Environments")
        self.choose(Path(sys.prefix).name)

    def choose(self, words):
        self.page.locator(".quick-input-list .monaco-list-row", has_text=words).first.click()

    def command(self, title):
        """Run a command from the palette, which lists it only once its extension has started."""

        def listed():
            self.page.keyboard.press("F1")
            self.page.locator(".quick-input-box input").fill(f">{title}")
            with suppress(AssertionError):
                expect(rows.get_by_text(title, exact=True).first).to_be_visible(timeout=3000)
                return True
            self.page.keyboard.press("Escape")

        rows = self.page.locator(".quick-input-list")
        leaks.wait_until(listed, 90, title)
        rows.get_by_text(title, exact=True).first.click()

    def begin(self, code):
        """Run code in a new last cell, and give that cell."""
        self.page.keyboard.press("F6")
        self._last += 1
        cell = self.page.locator(f".code-cell-row[data-index='{self._last}']")
        cell.locator(".view-lines").click()
        self.page.keyboard.insert_text(code)
        expect(cell.locator(".view-line")).to_have_count(code.count("\n") + 1)
        self.page.keyboard.press("F7")  # So that there is room below it.
        cell.locator(".run-button-container .codicon-notebook-execute").click()
        return cell

    def finish(self, cell):
        cell.locator(".codicon-notebook-state-success, .codicon-notebook-state-error").wait_for()

    def run(self, code):
        self.finish(self.begin(code))

    def press(self, button):
        toolbar = self.page.locator(".notebook-toolbar-container")
        toolbar.get_by_role("button", name=button).first.click()

    def _serve(self, stack, folder):
        (folder / "extensions").mkdir()
        for name in EXTENSIONS:
            (folder / "extensions" / name).symlink_to(BUILT / name)
        nowhere = stack.enter_context(socket.socket())  # It never listens, so it refuses.
        nowhere.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{nowhere.getsockname()[1]}"
        (folder / "data/User").mkdir(parents=True)
        settings = _SETTINGS | {"http.proxy": proxy}
        (folder / "data/User/keybindings.json").write_text(json.dumps(_KEYS))
        (folder / "data/User/settings.json").write_text(json.dumps(settings))
        self._password = secrets.token_hex()
        env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        env |= {"HTTP_PROXY": proxy, "HTTPS_PROXY": proxy, "EXTENSIONS_GALLERY": "{}"}
        env |= {"HOME": str(folder), "PASSWORD": self._password}
        env["PATH"] += f"{os.pathsep}{BUILT}/server/bin"
        command = [
            *(BUILT / "server/bin/node", BUILT / "server/share/code-server"),
            *("--bind-addr=127.0.0.1:0", f"--user-data-dir={folder}/data"),
            f"--extensions-dir={folder}/extensions",
            *("--disable-telemetry", "--disable-update-check", "--disable-workspace-trust"),
        ]
        log = folder / "server.log"
        server = subprocess.Popen(command, env=env, stdout=stack.enter_context(log.open("w")))
        self._server = server
        stack.callback(self._stop)

        def address():
            assert server.poll() is None, log.read_text()
            return re.search(r"listening on (http://[\d.:]+)", log.read_text())

        self._address = leaks.wait_until(address, 60, "code-server to start")[1]

    def _stop(self):
        """End all that it started: its extensions would wait for hours for a page to return."""
        started = leaks.descendants(self._server.pid)
        self._server.terminate()
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._server.wait(30)
