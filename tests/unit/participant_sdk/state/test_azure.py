import pytest

from participant_sdk.state.azure import AzureTableStorage
from participant_sdk.testing.contracts import STORAGE_CHECKS


@pytest.mark.parametrize("check", STORAGE_CHECKS, ids=lambda check: check.__name__)
async def test_azure_table_keeps_the_storage_contract(azure_table, check):
    await check(lambda: AzureTableStorage(azure_table, "bank/3-of-8"))
