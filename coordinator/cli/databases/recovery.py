"""Carries out the log's decisions on a database. The coordinator judges; this only acts."""

from collections.abc import Callable, Iterator, Sequence

from coordinator.cli.databases import trial_stores
from coordinator.cli.databases.connection import Database
from coordinator.cli.databases.recovery_report import Outcome, Report
from participant_sdk.sql._base.gids import Gid
from participant_sdk.sql._dialects.ledger import Store
from txcoord.v1.operator_pb2 import ReconcileRequest, ReconcileResponse
from txcoord.v1.participant_pb2 import Hello, LogMark

# Few enough for one request, and for the time that one use of the connection may take.
PAGE_IDS = 200


class Objection(Exception):
    """The store and the log do not belong together (rule 15)."""


class Recovery:
    def __init__(
        self,
        database: Database,
        ask: Callable[[ReconcileRequest], ReconcileResponse],
        dry_run: bool,
    ) -> None:
        self._database = database
        self._ledger = database.ledger
        self._ask = ask
        self._dry_run = dry_run

    def run(self) -> Report:
        database = self._database
        database.do(database.dialect.survey)
        if not self._dry_run:
            trial_stores.remove_abandoned(database)
        enrolled = database.do(self._ledger.stores)
        stores = sorted(store for store in enrolled if not trial_stores.is_trial(store))
        if stores:
            # A standby's answers may be stale, and a lazy server could lose what we acknowledge.
            database.do(database.dialect.check)
        outcomes = [Outcome(store.name) for store in stores]
        # All marks go first, since any one of them may show that the log is an older copy.
        for step in (self._introduce, self._recover):
            for store, outcome in zip(stores, outcomes, strict=True):
                try:
                    if not outcome.objection:
                        step(store, outcome)
                except Objection as objection:
                    outcome.objection = str(objection)
        return Report(self._dry_run, outcomes, self._unclaimed(enrolled))

    def _unclaimed(self, stores: Sequence[Store]) -> list[str]:
        dialect = self._database.dialect
        # XA lists the branches of every database on the server.
        gids = [] if dialect.name == "mysql" else self._database.do(dialect.prepared)
        # A participant, or a trial, may have started meanwhile.
        known = {store.store_id for store in (*stores, *self._database.do(self._ledger.stores))}
        return [str(gid) for gid in gids if gid.store_id not in known]

    def _introduce(self, store: Store, _: Outcome) -> None:
        self._reconcile(store)

    def _recover(self, store: Store, outcome: Outcome) -> None:
        do, store_id = self._database.do, store.store_id
        unconfirmed = self._reconcile(store).unconfirmed
        prepared = do(self._ledger.prepared, store_id)
        vanished: list[str] = []
        for page in _pages(prepared):
            answer = self._reconcile(store, prepared=page)
            outcome.undecided += answer.undecided
            outcome.in_doubt += answer.in_doubt
            vanished += self._commit(store, answer.commit, outcome.committed, outcome)
            held = set() if self._dry_run else do(self._ledger.rollback, store_id, answer.abort)
            for transaction_id in answer.abort:
                (outcome.held if transaction_id in held else outcome.rolled_back).append(
                    transaction_id
                )
        for page in _pages(sorted(set(unconfirmed).difference(prepared))):
            vanished += self._commit(store, page, [], outcome)
        applied = do(self._ledger.applied, store_id)
        if (prepared or applied) and not self._dry_run:
            # Makes all of the above durable, and lets a copy from before it be told apart.
            do(self._ledger.advance, store.name, store.log, steps=1)
        self._report_back(store, applied, vanished, outcome)

    def _commit(
        self, store: Store, transaction_ids: Sequence[str], committed: list[str], outcome: Outcome
    ) -> list[str]:
        """Returns those that are neither prepared nor applied."""
        do, store_id = self._database.do, store.store_id
        if self._dry_run:
            prepared, is_applied = (
                do(self._ledger.prepared, store_id),
                self._database.dialect.is_applied,
            )
            answers = {
                t: t in prepared or do(is_applied, Gid(store_id, t)) for t in transaction_ids
            }
        else:
            answers = dict(do(self._ledger.commit, store_id, transaction_ids))
        committed += [t for t in transaction_ids if answers.get(t)]
        outcome.held += [t for t in transaction_ids if answers.get(t) is None]
        return [t for t in transaction_ids if answers.get(t) is False]

    def _report_back(
        self, store: Store, applied: list[str], vanished: list[str], outcome: Outcome
    ) -> None:
        """A marker goes only once the coordinator will never ask for it again (rule 13)."""
        for page in _pages(vanished):
            outcome.heuristic += self._reconcile(store, vanished=page).heuristic
        for page in _pages(applied):
            answer = self._reconcile(store, applied=page)
            outcome.heuristic += answer.heuristic
            if not self._dry_run:
                self._database.do(self._ledger.forget, store.store_id, list(answer.forget))
            outcome.markers_deleted += len(answer.forget)
            outcome.markers_kept += len(page) - len(answer.forget)

    def _reconcile(
        self,
        store: Store,
        prepared: Sequence[str] = (),
        applied: Sequence[str] = (),
        vanished: Sequence[str] = (),
    ) -> ReconcileResponse:
        refused, objection = None, ""
        # A replica that still runs may report a newer position between our read and our request.
        while (now := self._database.do(self._ledger.store, store.name)) != refused:
            if now is None or now.store_id != store.store_id:
                break
            log = LogMark(**now.log._asdict())
            hello = Hello(name=now.name, store_id=now.store_id, log=log, prepared=prepared)
            request = ReconcileRequest(
                store=hello,
                position=now.position,
                applied=applied,
                vanished=vanished,
                dry_run=self._dry_run,
            )
            response = self._ask(request)
            if not response.objection:
                return response
            refused, objection = now, response.objection
        raise Objection(objection or "its database was replaced while this ran")


def _pages(transaction_ids: Sequence[str]) -> Iterator[Sequence[str]]:
    for start in range(0, len(transaction_ids), PAGE_IDS):
        yield transaction_ids[start : start + PAGE_IDS]
