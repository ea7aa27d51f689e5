import zlib

import pytest

from coordinator.core import Entry
from coordinator.log.packing import MAX_PACKED_BYTES, pack_body, unpack_body

LONGEST = Entry("key", "done", "é" * (MAX_PACKED_BYTES // 2), 5, "alias")


def test_the_longest_body_that_is_packed_comes_back():
    assert unpack_body("key", "alias", pack_body(LONGEST)) == LONGEST.body


@pytest.mark.parametrize(
    "packed",
    [pack_body(LONGEST)[:-2], b"\xff" * 20, zlib.compress(bytes(1 << 20), wbits=-13)],
    ids=["cut short", "nonsense", "too long"],
)
def test_a_damaged_body_is_refused_by_name(packed):
    with pytest.raises(ValueError, match="entry 'key' is damaged"):
        unpack_body("key", "alias", packed)
