from tests.integration.sagas.conftest import desk  # noqa: F401
