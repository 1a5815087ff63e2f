import pytest

from tests.support.processes import stop_named_clusters


@pytest.fixture(scope="module", autouse=True)
def no_named_cluster_is_left():
    yield
    stop_named_clusters()
