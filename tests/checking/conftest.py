from tests.long_runs.conftest import options, two  # noqa: F401 (fixtures)
