"""Whatever we parse gives a right value or our own error, and nothing else."""

import contextlib
import json
import math

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from coordinator.cli.values import parse_duration
from coordinator.core.transactions.operations import fingerprint
from tests.integration.properties import examples
from txcoord.wire import ids, limits
from txcoord.wire.addresses import join_address, split_address
from txcoord.wire.failures import MAX_MESSAGE_BYTES, Failure, Refused, fail, reasons

# With lone surrogates, as a command line or a file name can hold.
any_text = st.text(st.characters(exclude_categories=())) | st.text("\ud800\x00\n a٣²")
json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(10**30), 10**30)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text('[]{}"\\é\x00😀', max_size=8),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('a["\\', max_size=3), inner),
    max_leaves=8,
)


def accepts(check, *arguments):
    try:
        check(*arguments)
    except Refused as refusal:
        assert refusal.failure.reason == reasons.REASON_INVALID_REQUEST
        return False
    return True


@examples(50)
@given(st.randoms(use_true_random=True), st.integers(0, 2**48 - 1))
def test_ids_and_headers_read_back(random, stamp_ms):
    epoch_id, ticket = ids.new_identity(random), ids.new_ticket(random)
    made = ids.new_transaction_id(ids.id_prefix(epoch_id, stamp_ms), random)
    assert accepts(limits.check_transaction_id, made)
    assert (ids.epoch_of(made), ids.stamp_of(made), len(made)) == (epoch_id, stamp_ms, 50)
    assert ids.parse_header(f" {ids.format_header(made, ticket)}\r\n") == (made, ticket)


@examples(100)
@given(st.integers(0, 85), st.integers(0, 2), any_text)
def test_a_damaged_header_is_refused_or_is_well_formed(start, length, insert):
    header = ids.format_header(f"{'a' * 16}-{'0' * 12}-{'b' * 20}", "c" * 32)
    damaged = header[:start] + insert + header[start + length :]
    shape = damaged.strip().translate(str.maketrans("0123456789abcdef", "h" * 16))
    fits = damaged.strip()[:2] == "1." and shape[2:] == ".".join(
        ["-".join("h" * n for n in (16, 12, 20)), "h" * 32]
    )
    parsed = ids.parse_header(damaged)
    assert (ids.format_header(*parsed) if parsed else None) == (damaged.strip() if fits else None)


@examples(100)
@given(any_text, st.sampled_from([1, 100]))
def test_an_accepted_name_fits_the_wire_and_any_message_fits_the_metadata(text, repeats):
    text *= repeats
    if accepts(limits.check_name, text, "name"):
        assert 0 < len(text.encode()) <= limits.MAX_NAME_BYTES
        assert min(text) >= " "
    assert not accepts(limits.check_transaction_id, text)
    sent = fail(reasons.REASON_REQUESTED, text, error_type=text).SerializeToString()
    assert len(Failure.FromString(sent).message.encode()) <= MAX_MESSAGE_BYTES


@examples(50)
@given(
    st.dictionaries(st.sampled_from(["ms", "s", "m", "h", "d"]), st.integers(1, 999), min_size=1),
    st.sampled_from(["", " ", "\t"]),
    st.sampled_from([str.lower, str.upper]),
)
def test_durations_read_as_typed(parts, space, case):
    unit_s = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
    text = case("".join(f"{space}{number}{space}{unit}" for unit, number in parts.items()))
    assert parse_duration(text + "\n") == pytest.approx(
        sum(n * unit_s[u] for u, n in parts.items())
    )


@examples(100)
@given(any_text | st.text("019.-e msdhinf"))
@example("1s  " * 24 + "x")  # Takes hours if the pattern can backtrack over the spaces.
def test_any_other_duration_is_in_range_or_named_in_the_error(text):
    try:
        seconds = parse_duration(text)
    except ValueError as error:
        assert repr(text) in str(error)
    else:
        assert math.isfinite(seconds) and seconds >= 0.001


@examples(50)
@given(
    st.ip_addresses().map(str) | st.sampled_from(["localhost", "db-1.example.test", "my_host"]),
    st.integers(0, 65535),
)
def test_addresses_read_back_whatever_their_case_and_padding(host, port):
    assert split_address(f" {join_address(host, port).upper()}\n") == (host, port)


@examples(200)
@given(any_text | st.text("a1.[]:/ \n\x00@") | st.text("a:[] \x00", max_size=4).map("{}:1".format))
@example("[]:1")
@example("a b:1")
@example("h:" + "9" * 5000)
def test_any_other_address_is_usable_or_named_in_the_error(text):
    try:
        host, port = split_address(text)
    except ValueError as error:
        assert repr(text) in str(error)
    else:
        assert host and host.isprintable() and not set(host) & set(" []/@")
        assert split_address(join_address(host, port)) == (host, port)


def depth(value):
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(depth, value), default=0) if isinstance(value, list) else 0


@examples(100)
@given(json_values, st.integers(60, 66), st.booleans())
def test_json_is_refused_exactly_when_it_is_too_deep(value, layers, ascii_only):
    for layer in range(layers):
        value = {'"[': value} if layer % 2 else ["]}\\", value]
    text = json.dumps(value, ensure_ascii=ascii_only)
    assert accepts(limits.check_json, text, "It") == (depth(value) <= limits.MAX_JSON_DEPTH)


@examples(200)
@given(json_values, st.integers(0, 30), st.text('[]{}",:\\0-.eu\x00\n', max_size=3))
@example("", 1, "\\ud800")
@example(0, 0, "[" * 100_000)
@example(0, 0, "1e" + "9" * 30)
def test_json_that_we_pass_on_can_be_read_by_others(value, at, insert):
    text = json.dumps(value)
    text = text[:at] + insert + text[at:]
    if accepts(limits.check_json, text, "It"):
        json.loads(text, parse_constant=pytest.fail)
        with contextlib.suppress(Refused):
            fingerprint(request_json=text)


@examples(50)
@given(json_values, json_values)
def test_fingerprints_ignore_spelling_but_not_content(one, other):
    plain = fingerprint(request_json=json.dumps(one))
    respelled = json.dumps(one, indent=2, sort_keys=True, ensure_ascii=False)
    assert fingerprint(request_json=respelled) == plain
    assert one == other or fingerprint(request_json=json.dumps(other)) != plain
