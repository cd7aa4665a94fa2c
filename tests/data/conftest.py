import pytest

from tests.data.source_writers import INITDB, start_postgresql


@pytest.fixture(scope="session")
def postgresql():
    if not INITDB:
        pytest.skip("PostgreSQL's server is not installed")
    with start_postgresql() as server:
        yield server
