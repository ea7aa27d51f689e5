"""Who may do what. Whatever the table does not name is refused to everyone."""

from typing import NamedTuple

from coordinator.core.base.principals import Principal, Role, denied
from txcoord.wire.failures import Refused, reasons


class Rule(NamedTuple):
    roles: frozenset[Role]
    # Needs no token even where tokens are required.
    is_public: bool = False
    # Also open to the participants that hold a branch of the transaction that it names.
    is_work: bool = False
    # Without a token, only for a caller that is known to be the daemon's own user or root.
    is_operating: bool = False


_PUBLIC = Rule(frozenset(Role), is_public=True)
_ANYONE = Rule(frozenset(Role))
_CALLERS = Rule(frozenset({Role.CLIENT, Role.PARTICIPANT, Role.ADMIN, Role.ANONYMOUS}))
_WORKERS = _CALLERS._replace(is_work=True)
_PARTICIPANTS = Rule(frozenset({Role.PARTICIPANT, Role.ANONYMOUS}))
_READERS = Rule(frozenset({Role.MONITOR, Role.ADMIN, Role.ANONYMOUS}))
_OPERATORS = Rule(frozenset({Role.ADMIN, Role.ANONYMOUS}), is_operating=True)
# Never anonymous, or a local program could plant a token for the day that the daemon goes public.
_ADMINS = Rule(frozenset({Role.ADMIN}))

# A request inside the Exchange stream follows the rule of the unary RPC that takes its message.
RULES: dict[str, Rule] = {
    "Coordinator.Begin": _CALLERS,
    "Coordinator.Call": _WORKERS,
    "Coordinator.Commit": _CALLERS,
    "Coordinator.Abort": _CALLERS,
    "Coordinator.Transact": _CALLERS,
    "Coordinator.GetOutcome": _CALLERS,
    "Coordinator.IssueTicket": _WORKERS,
    "Coordinator.Exchange": _CALLERS,
    "Coordinator.Enlist": _CALLERS,
    "Coordinator.Snapshot": _CALLERS,
    "Sagas.StartSaga": _CALLERS,
    # Only a saga's own identity is shown its arguments and results.
    "Sagas.GetSaga": Rule(_CALLERS.roles | _READERS.roles),
    "Sagas.SignalSaga": _CALLERS,
    "Sagas.CancelOwnSaga": _CALLERS,
    "Participants.Attach": _PARTICIPANTS,
    "Monitor.GetStatus": _READERS,
    "Monitor.ListTransactions": _READERS,
    "Monitor.GetTransaction": _READERS,
    "Monitor.Search": _READERS,
    "Operator.ListParticipants": _READERS,
    "Operator.AcceptParticipant": _OPERATORS,
    "Operator.RetireParticipant": _OPERATORS,
    "Operator.AbortTransaction": _OPERATORS,
    "Operator.Backup": _OPERATORS._replace(roles=_OPERATORS.roles | {Role.BACKUP}),
    "Operator.Resolve": _OPERATORS,
    "Operator.ClearHeuristic": _OPERATORS,
    "Operator.Reconcile": _OPERATORS,
    "SagaOperator.ListSagas": _READERS,
    "SagaOperator.RetrySaga": _OPERATORS,
    "SagaOperator.ResumeSagas": _OPERATORS,
    "SagaOperator.CancelSaga": _OPERATORS,
    "SagaOperator.MarkStepDone": _OPERATORS,
    "SagaOperator.DiscardCall": _OPERATORS,
    "Access.CreateToken": _ADMINS,
    "Access.ListTokens": _ADMINS,
    "Access.RevokeToken": _ADMINS,
    "Access.ListAuditRecords": _READERS,
    "Health.Check": _PUBLIC,
    "Health.List": _PUBLIC,
    "Health.Watch": _PUBLIC,
    "ServerReflection.ServerReflectionInfo": _ANYONE,
    "GET /healthz": _PUBLIC,
    "GET /readyz": _PUBLIC,
    # The status page's fixed files hold no data, and must load in order to ask for a token.
    "GET /": _PUBLIC,
    "GET /static/{name}": _PUBLIC,
    # Every other page: the metrics, and the status page's data.
    "GET": _READERS,
}


def authorize(who: Principal, action: str) -> Rule:
    rule = RULES.get(action)
    if rule is None:
        raise denied(f"Nobody may use {action}: the coordinator has no rule for it.")
    if who.role not in rule.roles:
        roles = " or ".join(sorted(rule.roles - {Role.ANONYMOUS}))
        if who.role is Role.ANONYMOUS:
            raise Refused(
                reasons.REASON_UNAUTHENTICATED,
                f"{action} needs a token with the role {roles}. "
                "`txcoord token bootstrap` makes the first one.",
            )
        raise denied(f'{action} needs the role {roles}, and "{who.identity}" has {who.role}.')
    return rule
