"""The mark by which a move keeps a store from being used in two places.

It is stored as the record of a branch that no transaction has. So every storage can hold it,
opening costs no further read, and a release that does not know it fails to open the store.
"""

import dataclasses
from typing import Literal

import msgspec

from participant_sdk._base.errors import ResourceUnusable
from participant_sdk.resource import Origin
from participant_sdk.state.storage import Stored

MARK_ID = f"{'0' * 16}-{'0' * 12}-{'0' * 20}"


class MoveMark(msgspec.Struct):
    # A target is "arriving", and then "arrived". A source is "leaving" once the copy is whole, and
    # "left" once the targets have arrived.
    stage: Literal["arriving", "arrived", "leaving", "left"]
    # Counts in place of the storage's own, which an empty target may have had already.
    store_id: str
    # The same for each attempt at one move.
    plan: str
    attempt: str
    destination: str
    # Of a store that a repartition made.
    origins: list[Origin] = []
    version: Literal[1] = 1


def take_mark(stored: Stored) -> tuple[Stored, MoveMark | None]:
    """The store as it is without its mark."""
    branches = dict(stored.branches)
    if not (record := branches.pop(MARK_ID, None)):
        return stored, None
    try:
        mark = msgspec.json.decode(record, type=MoveMark)
    except msgspec.DecodeError:
        raise ResourceUnusable("The state store was moved by a newer txcoord. Use that.") from None
    return dataclasses.replace(stored, store_id=mark.store_id, branches=branches), mark


def check_usable(mark: MoveMark | None, name: str) -> None:
    if mark is None or mark.stage == "arrived":
        return
    if mark.stage == "left":
        raise ResourceUnusable(
            f'The state store of "{name}" has moved to {mark.destination}. Use it there.'
        )
    raise ResourceUnusable(
        f'The state store of "{name}" is in the middle of a move to {mark.destination}. '
        "Run that move again, to finish it."
    )
