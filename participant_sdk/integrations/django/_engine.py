"""What both engines add to Django's. In a transaction, they pose as an outer `atomic` block."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from participant_sdk._context.accounting import LocalTransaction
from participant_sdk._context.scope import TOP, ambient, scope_variable
from participant_sdk.integrations.django import _on_commit, _participants, _testing
from participant_sdk.integrations.django._inside import Inside, posing_as_atomic

if TYPE_CHECKING:
    Stock = Any
else:
    Stock = object


class _Routed:
    """An attribute that has another value in each transaction."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, engine: "Engine | None", _: object = None) -> Any:
        if engine is None:
            return self
        if scope_variable.get().transaction is None or (inside := engine.inside()) is None:
            return engine.__dict__[self._name]
        if self._name == "connection" and not inside.is_rehearsal:
            return inside.gate
        return inside.attributes[self._name]

    def __set__(self, engine: "Engine", value: object) -> None:
        inside = None if scope_variable.get().transaction is None else engine.inside()
        (engine.__dict__ if inside is None else inside.attributes)[self._name] = value


def _outside(name: str) -> Callable[..., Any]:
    """A method that tends the thread's own connection, which a transaction does not use."""

    def method(self: "Engine") -> Any:
        stock = getattr(super(Engine, self), name)
        if scope_variable.get().transaction is None:
            return stock()
        with ambient(TOP):
            return stock()

    return method


class Engine(Stock):  # type: ignore[misc]
    def __init__(self, *args: Any, **options: Any) -> None:
        self._insides: dict[LocalTransaction, Inside] = {}
        with ambient(TOP):
            super().__init__(*args, **options)

    close = _outside("close")
    close_if_health_check_failed = _outside("close_if_health_check_failed")
    close_if_unusable_or_obsolete = _outside("close_if_unusable_or_obsolete")

    def inside(self) -> Inside | None:
        transaction = scope_variable.get().transaction
        if transaction is None:
            return None
        if transaction not in self._insides:
            self._insides = {t: each for t, each in self._insides.items() if not t.is_closed}
            self._insides[transaction] = Inside(self.__dict__, transaction)
        return self._insides[transaction]

    def in_branch(self) -> Inside | None:
        inside = self.inside()
        return None if inside is None or inside.is_rehearsal else inside

    def create_cursor(self, name: str | None = None) -> Any:
        inside = self.in_branch()
        return super().create_cursor(name) if inside is None else inside.gate.django_cursor(name)

    def is_usable(self) -> bool:
        inside = self.in_branch()
        return bool(super().is_usable()) if inside is None else inside.transaction.failure is None

    def set_rollback(self, rollback: bool) -> None:
        super().set_rollback(rollback)
        if (inside := self.inside()) is not None and len(self.savepoint_ids) == inside.depth:
            inside.wants_rollback = rollback

    def on_commit(self, func: Callable[[], object], robust: bool = False) -> None:
        inside = self.in_branch()
        if inside is None or not callable(func):
            super().on_commit(func, robust)
        else:
            _on_commit.add(inside.transaction, self.alias, func, robust)

    # Once the transaction is doomed these are not needed, and their error would hide its cause.

    def _savepoint_rollback(self, sid: str) -> None:
        if (inside := self.in_branch()) is None or inside.gate.is_valid:
            super()._savepoint_rollback(sid)

    def _savepoint_commit(self, sid: str) -> None:
        inside = self.in_branch()
        if inside is None or (inside.gate.is_valid and inside.gate.may_release(sid)):
            super()._savepoint_commit(sid)


for _name in ("connection", *posing_as_atomic()):
    setattr(Engine, _name, _Routed(_name))


class Creation(Stock):  # type: ignore[misc]
    """Follows the test runner, as it makes and drops a test database."""

    def create_test_db(self, *args: Any, **options: Any) -> Any:
        _participants.stop(self.connection.alias)
        name = super().create_test_db(*args, **options)
        _testing.databases.add(self.connection.alias)
        return name

    def setup_worker_connection(self, _worker_id: int) -> None:
        super().setup_worker_connection(_worker_id)
        _testing.databases.add(self.connection.alias)

    def set_as_test_mirror(self, primary_settings_dict: Any) -> None:
        super().set_as_test_mirror(primary_settings_dict)
        _testing.databases.add(self.connection.alias)

    def destroy_test_db(self, *args: Any, **options: Any) -> None:
        # Aliases may share one test database, which is dropped only once.
        while _testing.databases:
            _participants.stop(_testing.databases.pop())
        super().destroy_test_db(*args, **options)
