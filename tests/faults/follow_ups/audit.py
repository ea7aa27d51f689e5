"""Compares what the application's store says has committed with what reached the receiver."""

from collections import Counter
from dataclasses import dataclass

from tests.faults.follow_ups.programs import has_saga, is_approved

SHIPPED = ["hold", "pack", "pack", "ship"]
UNDONE = ["hold", "pack", "pack", "undo pack", "undo pack", "undo hold"]


@dataclass
class Books:
    # Items by order key, in the application's store and in the receiver's.
    sent: dict[str, list[str]]
    received: dict[str, list[str]]
    # Each run of the external method, as (order key, item, idempotency key).
    notified: list[tuple[str, str, str]]
    # The last word on each item that was tried: asked, committed or aborted.
    answers: dict[str, str]
    # By item, the steps that the receiver has. Missing if no saga exists and no step ran.
    sagas: dict[str, list[str]]


def violations(books):
    committed = {item for items in books.sent.values() for item in items}
    for key, sent in books.sent.items():
        yield from _compare(sent, books.received[key], "call")
        runs = dict.fromkeys(run for run in books.notified if run[0] == key)
        # A repeat with the same idempotency key is allowed, and has just been dropped.
        yield from _compare(sent, [item for _, item, _ in runs], "external call")
    if len({run[2] for run in books.notified}) < len(set(books.notified)):
        yield "two calls shared an idempotency key"
    for item, answer in books.answers.items():
        if answer != "asked" and (item in committed) != (answer == "committed"):
            yield f"the caller was wrongly told that {item} {answer}"
    for item in sorted(books.sagas.keys() - committed):
        yield f"the saga of aborted {item} exists"
    for item in filter(has_saga, sorted(committed)):
        if (steps := books.sagas.get(item)) != (SHIPPED if is_approved(item) else UNDONE):
            yield f"the saga of {item} did {steps}"


def _compare(sent, arrived, what):
    counts = Counter(arrived)
    faults = [f"the {what} of {item} was lost" for item in sent if item not in counts]
    faults += [f"the {what} of {item} came twice" for item, n in counts.items() if n > 1]
    faults += [f"the {what} of aborted {item} came" for item in counts.keys() - set(sent)]
    if not faults and arrived != sent:
        faults.append(f"{what}s came out of order")
    return faults
