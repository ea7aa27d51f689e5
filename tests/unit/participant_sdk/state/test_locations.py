import pytest

from participant_sdk import StateStore
from participant_sdk.state.bridge import KeyValueBridge
from tests.support.key_values import MemoryKeyValues


@pytest.mark.parametrize(
    "text",
    [
        "DefaultEndpointsProtocol=https;AccountName=bank;AccountKey=Xyzzy/a==;EndpointSuffix=x",
        "TableEndpoint=https://bank.invalid;SharedAccessSignature=sv=1&sig=Xyzzy",
        "https://bank.invalid/state?sv=1&sig=Xyzzy",
        "cache:6380,password=Xyzzy,ssl=True",
        "redis://cache,password=Xyzzy",
        "host=db user=bank password=Xyzzy",
    ],
)
def test_a_connection_string_is_not_taken_for_a_folder_or_quoted(text):
    with pytest.raises(ValueError, match="redis://") as caught:
        StateStore(text)
    assert "xyzzy" not in str(caught.value).lower()


def test_a_key_value_store_without_its_bridge_is_refused():
    StateStore(KeyValueBridge(MemoryKeyValues({})))
    with pytest.raises(TypeError, match=r"MemoryKeyValues is not.*KeyValueBridge"):
        StateStore(MemoryKeyValues({}))
