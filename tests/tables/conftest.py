from tests.data.conftest import cache, table  # noqa: F401
