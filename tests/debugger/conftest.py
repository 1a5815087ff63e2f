import pytest

from tests.support.debugger import FrontEnd
from tests.support.kernel import Kernel


@pytest.fixture(scope="module")
def started(tmp_path_factory, request):
    with Kernel(tmp_path_factory.mktemp("debugged"), load=False) as kernel:
        front_end = FrontEnd(kernel)
        front_end.turn_on()
        kernel.ok("%load_ext nbdist")
        options = getattr(request.module, "options", lambda: {"device": "cpu"})()
        kernel.ok(f"import nbdist; nbdist.start(2, **{options})")
        yield front_end
        kernel.ok("%dist stop --force")


@pytest.fixture
def debugger(started):
    yield started
    started.clear()
    started.kernel.interrupt()  # In case the test has failed.
    started.kernel.run("pass")
