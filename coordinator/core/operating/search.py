"""Finds the transactions and sagas that an id may stand for, whoever began them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

from coordinator.core.base.effects import Done
from coordinator.core.base.principals import Principal, owner_of, scoped
from coordinator.core.base.records import Findings
from coordinator.core.base.scopes import scope_of
from coordinator.core.operating.explaining import explain_transaction, transaction_of
from coordinator.core.operating.saga_advice import advise
from coordinator.core.parts import Parts
from coordinator.core.sagas.saga import Saga
from coordinator.core.sagas.stored import ALIAS_PREFIX, CALL, decode
from txcoord.v1 import monitor_pb2 as wire
from txcoord.wire import http_keys, ids, limits
from txcoord.wire.failures import Refused, reasons

MAX_MATCHES = 20
# Commits wait while the log is read, so a few searches ask it for a few names at a time.
MAX_RUNNING = 8
_BATCH = 200
# For all the spellings of one search together.
MAX_NAMES = 10_000


@dataclass(eq=False)
class Search:
    _parts: Parts
    _request: wire.SearchRequest
    _who: Principal
    _done: Done
    _running: set["Search"]

    def __post_init__(self) -> None:
        self._response = wire.SearchResponse()
        self._text = self._request.text.strip()
        self._transaction_ids: dict[str, None] = {}
        self._sagas: dict[str, Saga] = {}
        self._names_left = MAX_NAMES
        self._has_exact_match = True

    def begin(self) -> None:
        request, text = self._request, self._text
        limits.check_name(text, "id")
        for what in ("identity", "caller", "service"):
            if value := getattr(request, what):
                limits.check_name(value, what)
        self._parts.effects.check_room_for_question()
        if ids.is_transaction_id(text.lower()):
            self._transaction_ids[text.lower()] = None
            # One that is open is explained without the log, which may be what it waits for.
            if text.lower() in self._parts.transactions.open:
                self._answer()
                return
        if len(self._running) >= MAX_RUNNING:
            raise Refused(reasons.REASON_OVERLOADED, "Too many searches await the log. Try again.")
        self._running.add(self)
        # Ids that differ in case are different ids, so those count only if the given one is absent.
        given = dict.fromkeys((text, request.text[: limits.MAX_NAME_BYTES]))
        others = dict.fromkeys((text.lower(), text.upper(), text.capitalize()))
        self._try(list(given), [spelling for spelling in others if spelling not in given])

    def _try(self, spellings: list[str], fallbacks: list[str] | None) -> None:
        names = list(islice(self._names(spellings), self._names_left))
        self._names_left -= len(names)
        self._ask(list(dict.fromkeys(names)), fallbacks)

    def _names(self, spellings: list[str]) -> Iterator[str]:
        """Each operation id that the log may hold for these."""
        parts, request = self._parts, self._request
        unconfirmed = (c.operation_id or "" for c in parts.confirmations.pending.values())
        in_use = map(scope_of, chain(parts.operations.attempts, unconfirmed))
        scopes = list(
            dict.fromkeys(chain([""], parts.scopes.known, in_use, parts.sagas.table.scopes_in_use))
        )
        if request.identity:
            owners = [request.identity]
            scopes = [scope for scope in scopes if owner_of(scope) == request.identity]
        else:
            # A log of version 0.1 lists no scopes, but it names who has or had a token.
            holders = (token.identity for token in parts.keyring.tokens.values())
            former = (r.subject for r in parts.audit.records if r.action == "token revoke")
            owners = list(dict.fromkeys(chain(map(owner_of, scopes), holders, former)))
        for spelling in spellings:
            yield from (scope + spelling for scope in scopes if scope.endswith("/"))
            yield from (scoped(owner, spelling) for owner in owners)
        if request.caller:
            services = [request.service] if request.service else ["", *parts.participants.records]
            for service in services:
                for spelling in spellings:
                    name = http_keys.operation_id(service, request.caller, spelling.strip('"'))
                    yield from (scoped(owner, name) for owner in owners)

    def _ask(self, names: list[str], fallbacks: list[str] | None) -> None:
        batch = names[:_BATCH]
        entry_names = [ALIAS_PREFIX + name for name in batch]
        if ids.is_saga_id(self._text.lower()):
            entry_names.append(self._text.lower())

        def found(findings: Findings) -> None:
            self._collect(batch, entry_names, findings)
            count = len(self._transaction_ids) + len(self._sagas)
            if count > MAX_MATCHES:
                self._response.notes.append("There are more. Give the identity or the namespace.")
            elif rest := names[_BATCH:]:
                return self._ask(rest, fallbacks)
            elif not count and fallbacks:
                self._has_exact_match = False
                return self._try(fallbacks, None)
            elif count and fallbacks is None:
                self._response.notes.append(
                    "Nothing has exactly that id. What was found differs in letter case."
                )
            self._running.remove(self)
            return self._answer()

        self._parts.effects.find(found, operation_ids=batch, entry_names=entry_names)

    def _collect(self, names: list[str], entry_names: list[str], findings: Findings) -> None:
        for name in names:
            if transaction_id := transaction_of(self._parts, name, findings):
                self._transaction_ids[transaction_id] = None
        unfinished = self._parts.sagas.table.unfinished
        for entry in filter(None, map(findings.entries.get, entry_names)):
            if saga := unfinished.get(entry.key):
                self._sagas[entry.key] = saga
            elif entry.kind != CALL:
                self._sagas[entry.key] = decode(entry.body)

    def _answer(self) -> None:
        parts, response = self._parts, self._response
        is_brief = len(self._transaction_ids) + len(self._sagas) > 1
        for saga in islice(self._sagas.values(), MAX_MATCHES):
            match = response.matches.add(identity=saga.identity)
            parts.sagas.reports.describe(self._who, saga, match.saga, is_brief)
            if is_brief:
                del match.saga.results_json[:]
                match.saga.result_json = ""
            match.advice, match.commands[:] = advise(saga, match.saga)
        self._explain(list(self._transaction_ids)[: MAX_MATCHES - len(response.matches)])

    def _explain(self, transaction_ids: list[str]) -> None:
        parts, response = self._parts, self._response

        def add(report: wire.GetTransactionResponse) -> None:
            response.matches.add(identity=report.identity, transaction=report)
            self._explain(transaction_ids[1:])

        if transaction_ids:
            explain_transaction(parts, transaction_ids[0], self._who, add)
            return
        if not response.matches:
            self._explain_absence()
        self._warn(is_absent=not (response.matches and self._has_exact_match))
        found = [m.saga.operation_id or m.transaction.operation_id for m in response.matches]
        if len(found) == 1 and found[0].lower().endswith(f"/{self._text.lower()}"):
            response.notes.append(f'It was found in a namespace, as "{found[0]}".')
        finish = partial(self._done, response)
        # A saga that has ended stays in the table until its end is durable.
        table = parts.sagas.table
        if any(s.is_finished and s.id in table.unfinished for s in self._sagas.values()):
            parts.effects.after_write(finish)
        else:
            finish()

    def _explain_absence(self) -> None:
        """The ordinary ways in which it may have committed nonetheless."""
        parts, request, notes = self._parts, self._request, self._response.notes
        retention_s = parts.settings.operation_retention_s
        if ids.is_saga_id(self._text.lower()):
            notes.append(
                "An enqueued call leaves no record once it is delivered or discarded. A saga is "
                f"kept for {_span(retention_s)} after it ends."
            )
        else:
            whose = f'the identity "{request.identity}"' if request.identity else "any identity"
            notes.append(
                f"No transaction or saga of {whose} has this operation id. Those that committed "
                f"are kept for {_span(retention_s)}, so an older one would not show. Nor does an "
                "attempt that aborted, or work that was given no operation id."
            )
            notes.append(
                "An Idempotency-Key is found only with its exact caller and service."
                if request.caller
                else "An Idempotency-Key is found only if you also give its caller."
            )
        if not parts.history.gaps and (age_s := parts.clock.elapsed_ms / 1000) < retention_s:
            notes.append(f"This log has run for {_span(age_s)}, and knows of nothing earlier.")

    def _warn(self, is_absent: bool) -> None:
        parts, warnings = self._parts, self._response.warnings
        if is_absent and parts.history.gaps:
            warnings.append(
                "This log was restored from a copy or a standby, and lacks what committed after "
                "that was made. Check the participants' data before you repeat the work."
            )
        if not self._names_left:
            warnings.append("The search was cut short. Give the identity, and a key's service.")
        elif is_absent and parts.scopes.may_lack_some:
            warnings.append(
                "There are too many namespaces to search them all. If the id has one, give it as "
                "NAMESPACE/ID. If its token was revoked, give the identity."
            )


def _span(seconds: float) -> str:
    for unit, size_s in (("days", 86_400), ("hours", 3_600), ("minutes", 60)):
        if seconds >= 2 * size_s:
            return f"{seconds / size_s:.3g} {unit}"
    return f"{seconds:.3g} s"
