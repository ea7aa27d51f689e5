"""`atomic()`: one transaction across all aliases, and whatever else the code calls."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast, overload

from asgiref.sync import iscoroutinefunction, sync_to_async
from django.db import connections

from participant_sdk._base.errors import AbortReason, TransactionAborted
from participant_sdk._base.options import TransactionOption
from participant_sdk._context.accounting import LocalTransaction
from participant_sdk._context.scope import Transaction, ambient, scope_variable
from participant_sdk.integrations.django import _participants
from participant_sdk.integrations.django._on_commit import Hook, due_hooks
from participant_sdk.sql._base.branch import Branch

F = TypeVar("F", bound=Callable[..., Any])


class Atomic:
    """For `with`, for `async with`, or as a decorator of either kind of function."""

    def __init__(self, new: Callable[[], contextlib.AbstractContextManager[Transaction]]) -> None:
        self._new = functools.partial(Atomic, new)
        self._block = new()
        self._is_used = False

    def __call__(self, function: F) -> F:
        async def awaiting(*args: Any, **options: Any) -> Any:
            async with self._new():
                return await function(*args, **options)

        def blocking(*args: Any, **options: Any) -> Any:
            with self._new():
                return function(*args, **options)

        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("A generator runs after it returns. Use `with atomic():` inside it.")
        wrapper = awaiting if iscoroutinefunction(function) else blocking
        return cast(F, functools.wraps(function)(wrapper))

    def __enter__(self) -> Transaction:
        if self._is_used:
            raise RuntimeError("Call atomic() again for each block.")
        self._is_used = True
        return self._block.__enter__()

    def __exit__(self, *ending: Any) -> None:
        self._block.__exit__(*ending)

    # Both run on the thread that the async ORM uses, and asgiref copies context variables back.

    async def __aenter__(self) -> Transaction:
        self._outer = scope_variable.get()
        try:
            return await sync_to_async(self.__enter__)()
        except BaseException:
            scope_variable.set(self._outer)
            raise

    async def __aexit__(self, *ending: Any) -> None:
        try:
            await sync_to_async(self.__exit__)(*ending)
        finally:
            scope_variable.set(self._outer)


@overload
def atomic(option: F, /) -> F: ...


@overload
def atomic(
    option: TransactionOption = ...,
    *,
    timeout: float | None = ...,
    read_only: bool = ...,
    exclusive: bool = ...,
    operation_id: str | None = ...,
    request: object = ...,
    wait: bool = ...,
) -> Atomic: ...


def atomic(option: Any = TransactionOption.CREATE_OR_JOIN, **options: Any) -> Any:
    """A block or decorator that commits everywhere or nowhere. It is not retried.

    It takes the options of `Client.transaction`.
    """
    if callable(option):
        return atomic(**options)(option)
    if isinstance(option, str) or options.keys() & {"using", "savepoint", "durable"}:
        raise TypeError(
            "txcoord's atomic() covers every alias, and takes the options of transaction(). "
            "For a savepoint on one alias, use django.db.transaction.atomic() inside it."
        )
    return Atomic(functools.partial(_block, option, options))


@contextlib.contextmanager
def _block(option: TransactionOption, options: dict[str, Any]) -> Iterator[Transaction]:
    outer, inner = scope_variable.get(), None
    due: list[Hook] = []
    branches: dict[str, Branch] = {}
    try:
        with _participants.client().transaction(option, **options) as handle:
            inner = scope_variable.get()
            transaction = inner.transaction
            if transaction is None or transaction is outer.transaction:
                yield handle
                return
            due_hooks[transaction] = due
            try:
                yield handle
            except Exception:
                look_back(transaction)
                raise
            finally:
                del due_hooks[transaction]
            if transaction.wants_abort:
                look_back(transaction)
            branches = _participants.branches(transaction)
    except TransactionAborted as abort:
        _raise_refused_prepare(abort, branches)
        raise
    finally:
        # An abandoned generator's block may end in the midst of any other code's transaction.
        if scope_variable.get() is inner:
            scope_variable.set(outer)
    # Under CREATE, they must not join the transaction around this one.
    with ambient(outer.outside()) if due else contextlib.nullcontext():
        for hook in due:
            hook()


def look_back(transaction: LocalTransaction) -> None:
    """Before an abort: raises if MariaDB or MySQL could not undo a write."""
    for alias, branch in _participants.branches(transaction).items():
        if connections[alias].vendor == "mysql":
            _participants.open_database(alias).look_back(branch)


def _raise_refused_prepare(abort: TransactionAborted, branches: dict[str, Branch]) -> None:
    """Django checks foreign keys at the commit, where its callers expect an IntegrityError."""
    for alias, branch in branches.items():
        database: Any = connections[alias]
        is_refused = branch.is_preparing and isinstance(branch.failure, database.Database.Error)
        if is_refused and abort.reason is AbortReason.APPLICATION_ERROR:
            with database.wrap_database_errors:
                raise cast(Exception, branch.failure)
