import pytest

from participant_sdk.state.bridge import KeyValueBridge
from participant_sdk.testing.contracts import KEY_VALUE_CHECKS, STORAGE_CHECKS
from tests.support.key_values import MemoryKeyValues


@pytest.mark.parametrize("check", STORAGE_CHECKS, ids=lambda check: check.__name__)
async def test_the_bridge_keeps_the_storage_contract(check):
    data = {}
    await check(lambda: KeyValueBridge(MemoryKeyValues(data)))


@pytest.mark.parametrize("check", KEY_VALUE_CHECKS, ids=lambda check: check.__name__)
async def test_a_right_store_passes_the_key_value_checks(check):
    data = {}
    await check(lambda: MemoryKeyValues(data))
