"""`txcoord recover`: asks for verdicts, has the SDK's ledger carry them out, and reports."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from coordinator.cli.databases import mysql_checks, postgres_checks, trial_stores
from coordinator.cli.databases.connection import Database
from participant_sdk.sql._dialects.ledger import Store
from txcoord.v1.operator_pb2 import ReconcileRequest, ReconcileResponse
from txcoord.v1.participant_pb2 import Hello, LogMark
from txcoord.wire.ids import find_transaction_id

# Few enough for one request, and for the time that one use of the connection may take.
PAGE_IDS = 200


class Objection(Exception):
    """The store and the log do not belong together (rule 15)."""


class Outcome(Struct):
    """One participant of the database. The lists hold transaction ids."""

    name: str
    # Why nothing of its was touched.
    objection: str = ""
    committed: list[str] = []
    rolled_back: list[str] = []
    # These stay prepared.
    undecided: list[str] = []
    in_doubt: list[str] = []
    held: list[str] = []
    # These did not follow the decision.
    heuristic: list[str] = []
    markers_deleted: int = 0
    markers_kept: int = 0


class Report(Struct):
    dry_run: bool
    participants: list[Outcome]
    # Branches in this database that carry the identity of none of its participants.
    unclaimed: list[str]
    # Prepared transactions that may be those of a participant in another language.
    foreign: list[str]

    @property
    def needs_attention(self) -> bool:
        return bool(self.unclaimed or self.foreign) or any(
            p.objection or p.undecided or p.in_doubt or p.held or p.heuristic
            for p in self.participants
        )


@dataclass
class Recovery:
    _database: Database
    _ask: Callable[[ReconcileRequest], ReconcileResponse]
    _dry_run: bool

    def run(self) -> Report:
        database = self._database
        database.do(database.dialect.survey)
        if not self._dry_run:
            trial_stores.remove_abandoned(database)
        enrolled = database.do(database.ledger.stores)
        stores = sorted(store for store in enrolled if not trial_stores.is_trial(store))
        if stores:
            # A standby's answers may be stale, and a lazy server could lose what we acknowledge.
            database.do(database.dialect.check)
        outcomes = [Outcome(store.name) for store in stores]
        # All marks go first, since any one of them may show that the log is an older copy.
        for step in (lambda store, _: self.reconcile(store), self._recover):
            for store, outcome in zip(stores, outcomes, strict=True):
                try:
                    if not outcome.objection:
                        step(store, outcome)
                except Objection as objection:
                    outcome.objection = str(objection)
        return Report(self._dry_run, outcomes, self._unclaimed(enrolled), self._foreign(stores))

    def _foreign(self, stores: Sequence[Store]) -> list[str]:
        """Only their participant knows where their evidence is, so only it can finish them."""
        checks = mysql_checks if self._database.dialect.name == "mysql" else postgres_checks
        names = [name for name in checks.prepared(self._database) if isinstance(name, str)]
        # With no store of ours here, whatever is prepared is what the operator came for.
        return [name for name in names if not stores or find_transaction_id(name)]

    def _unclaimed(self, stores: Sequence[Store]) -> list[str]:
        do, ledger = self._database.do, self._database.ledger
        # XA lists the branches of every database on the server.
        gids = [] if ledger.dialect.name == "mysql" else do(ledger.dialect.prepared)
        # A participant, or a trial, may have started meanwhile.
        known = {store.store_id for store in (*stores, *do(ledger.stores))}
        return [str(gid) for gid in gids if gid.store_id not in known]

    def _recover(self, store: Store, outcome: Outcome) -> None:
        do, ledger, store_id = self._database.do, self._database.ledger, store.store_id
        vanished: list[str] = []

        def settle(commits: Sequence[str], rollbacks: Sequence[str] = ()) -> set[str]:
            """Returns those that have followed their decision."""
            answers = do(ledger.settle, store_id, commits, rollbacks, dry_run=self._dry_run)
            outcome.held += [t for t in (*commits, *rollbacks) if t not in answers]
            vanished.extend(t for t, has_followed in answers.items() if not has_followed)
            return set(filter(answers.get, answers))

        unconfirmed = self.reconcile(store).unconfirmed
        prepared = do(ledger.prepared, store_id)
        for page in _pages(prepared):
            answer = self.reconcile(store, prepared=page)
            outcome.undecided += answer.undecided
            outcome.in_doubt += answer.in_doubt
            followed = settle(answer.commit, answer.abort)
            outcome.committed += [t for t in answer.commit if t in followed]
            outcome.rolled_back += [t for t in answer.abort if t in followed]
        for page in _pages(sorted(set(unconfirmed).difference(prepared))):
            settle(page)
        applied = do(ledger.applied, store_id)
        if (prepared or applied) and not self._dry_run:
            # Makes all of the above durable, and lets a copy from before it be told apart.
            do(ledger.advance, store.name, store.log, steps=1)
        for page in _pages(vanished):
            outcome.heuristic += self.reconcile(store, vanished=page).heuristic
        for page in _pages(applied):
            answer = self.reconcile(store, applied=page)
            outcome.heuristic += answer.heuristic
            # A marker goes only once the coordinator will never ask for it again (rule 13).
            if not self._dry_run:
                do(ledger.forget, store_id, list(answer.forget))
            outcome.markers_deleted += len(answer.forget)
            outcome.markers_kept += len(page) - len(answer.forget)

    def reconcile(
        self, store: Store, prepared: Sequence[str] = (), **found: Any
    ) -> ReconcileResponse:
        refused, objection = None, ""
        # A replica that still runs may report a newer position between our read and our request.
        while (now := self._database.do(self._database.ledger.reread, store)) and now != refused:
            log = LogMark(**now.log._asdict())
            hello = Hello(name=now.name, store_id=now.store_id, log=log, prepared=prepared)
            response = self._ask(
                ReconcileRequest(store=hello, position=now.position, dry_run=self._dry_run, **found)
            )
            if not response.objection:
                return response
            refused, objection = now, response.objection
        raise Objection(objection or "its database was replaced while this ran")


def _pages(transaction_ids: Sequence[str]) -> Iterator[Sequence[str]]:
    for start in range(0, len(transaction_ids), PAGE_IDS):
        yield transaction_ids[start : start + PAGE_IDS]


def show(report: Report) -> list[str]:
    lines = []
    if not (report.participants or report.unclaimed or report.foreign):
        lines.append("No Python participant has used this database, and nothing is prepared in it.")
    for outcome in report.participants:
        lines += _show_outcome(outcome, report.dry_run)
    if report.unclaimed:
        lines.append(
            "These belong to no participant here, and were left. Check the URL's role and "
            "search_path, and that txcoord_stores is intact:"
        )
        lines += [f"  {gid}" for gid in report.unclaimed]
    if report.foreign:
        lines.append(
            "These were not prepared by the Python SDK, and were left. If a participant in another "
            "language made them, start it, and it will finish them:"
        )
        for name in report.foreign:
            found = find_transaction_id(name)
            lines.append(f"  {name}  (see: txcoord show {found[0]})" if found else f"  {name}")
    if report.dry_run:
        lines.append("This was a dry run, and changed nothing.")
    return lines


def _show_outcome(outcome: Outcome, dry_run: bool) -> list[str]:
    title = f'Participant "{outcome.name}"'
    if outcome.objection:
        return [
            f"{title} was left as it is: {outcome.objection}.",
            "  Check --address and the URL. If both are right, start the participant, and it will "
            "print the command that accepts it.",
        ]
    sections = {
        "Would commit" if dry_run else "Committed": outcome.committed,
        "Would roll back" if dry_run else "Rolled back": outcome.rolled_back,
        "Not decided yet. Run this again in a moment": outcome.undecided,
        "In doubt, as the log lacks their history. Run `txcoord resolve ID commit|abort`, "
        "and then this again": outcome.in_doubt,
        "Held by a connection that is still open. End it, and run this again": outcome.held,
        "Finished against the decision. Put the data right, and run `txcoord clear ID`": (
            outcome.heuristic
        ),
    }
    lines = []
    for heading, transaction_ids in sections.items():
        if transaction_ids:
            lines += [f"  {heading}:", *(f"    {t}" for t in transaction_ids)]
    return [f"{title}:", *lines] if lines else [f"{title} has nothing prepared."]
