"""repo2docker's steps without Docker: environment.yml, then postBuild, as an ordinary user."""

import json
import os
import pwd
import secrets
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.display.lab import CHROMIUM, QUIET
from tests.install.support import assert_quick_start_passed, copy_checkout, run
from tests.support.leaks import wait_until

MICROMAMBA = shutil.which("micromamba")
pytestmark = [
    pytest.mark.install,
    pytest.mark.huge,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not MICROMAMBA, reason="needs micromamba on PATH"),
]


class Image:
    """As on Binder, the repository is the user's home."""

    def __init__(self, folder):
        self.home, prefix = folder / "home", folder / "environment"
        copy_checkout(self.home)
        env = {"HOME": self.home, "MAMBA_ROOT_PREFIX": folder / "mamba", "PATH": os.defpath}
        self.as_user = {"cwd": self.home, "env": {name: str(path) for name, path in env.items()}}
        if os.geteuid() == 0:
            user = pwd.getpwnam("nobody")
            run("chown", "-R", f"{user.pw_uid}:{user.pw_gid}", folder)
            self.as_user |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
        run(
            MICROMAMBA, "create", "-y", "-p", prefix, "-f", "binder/environment.yml", **self.as_user
        )
        self.activated = MICROMAMBA, "run", "-p", prefix
        self.jupyter = prefix / "bin/jupyter-lab"
        self.run("./binder/postBuild")

    def run(self, *command):
        return run(*self.activated, *command, **self.as_user)


@pytest.fixture(scope="module")
def image():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own are closed to other users.
        yield Image(Path(folder))


def test_the_quick_start_runs_on_a_cpu_build_of_torch(image):
    image.run("python", "-c", "import os, torch; assert os.geteuid() and not torch.version.cuda")
    printed = image.run("python", "notebooks/run.py", "notebooks/01_quick_start.ipynb")
    assert_quick_start_passed(printed)


def test_the_lesson_on_mpi_runs(image):
    printed = image.run("python", "notebooks/run.py", "notebooks/08_parameter_server.ipynb")
    assert "[0-3] The weights match one process's." in printed


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")
def test_jupyterlab_opens_on_the_first_lesson_and_shows_the_dashboard(image):
    token = secrets.token_hex()
    env = image.as_user["env"] | {"JUPYTER_TOKEN": token}
    command = [
        *(image.jupyter, "--no-browser", "--ip=127.0.0.1", "--port=0"),
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    server = subprocess.Popen(command, **image.as_user | {"env": env})

    def port():
        assert server.poll() is None
        file = image.home / f".local/share/jupyter/runtime/jpserver-{server.pid}.json"
        with suppress(OSError, ValueError):
            return json.loads(file.read_text())["port"]

    try:
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET).new_page()
            page.goto(f"http://127.0.0.1:{wait_until(port, 60, 'JupyterLab')}/lab?token={token}")
            expect(page.locator(".jp-Notebook h1")).to_contain_text("Quick start", timeout=60_000)
            page.get_by_text("Python 3 (ipykernel) | Idle").wait_for(timeout=60_000)
            page.locator(".jp-CodeCell .cm-content", has_text="%dist start").press("Shift+Enter")
            expect(page.locator(".nbdist-live tbody tr")).to_have_count(2, timeout=60_000)
    finally:
        server.terminate()
        server.wait(30)
