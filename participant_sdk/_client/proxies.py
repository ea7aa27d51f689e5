"""Proxies, which turn the use of an interface's method into a `Call`."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from participant_sdk._base.interfaces import Declaration, declarations
from participant_sdk._base.options import Call
from participant_sdk._base.partitions import Partitions
from participant_sdk._base.values import codec

T = TypeVar("T")


def make_proxy(
    interface: Any, name: str | Partitions, send: Callable[[Call], Any], *, blocks: bool
) -> Any:
    declared = declarations(interface)
    if isinstance(name, Partitions):
        return PartitionedProxy(
            name, [_Proxy(interface, declared, n, send, blocks) for n in name.names]
        )
    return _Proxy(interface, declared, name, send, blocks)


class PartitionedProxy(Generic[T]):
    """What `proxy` gives for `Partitions`: a proxy for each of them."""

    def __init__(self, partitions: Partitions, proxies: Iterable[T]) -> None:
        self._partitions = partitions
        #: Each partition's proxy, in order.
        self.all = tuple(proxies)

    def of(self, key: str) -> T:
        """The proxy of the partition that has the key."""
        return self.all[self._partitions.index(key)]

    def __repr__(self) -> str:
        return f"<Proxy for {self._partitions!r}>"


class _Proxy:
    """Has an attribute for each method of its interface."""

    def __init__(
        self,
        interface: Any,
        declared: dict[str, Declaration],
        participant: str,
        send: Callable[[Call], Any],
        blocks: bool,
    ) -> None:
        codec.check_name(participant, "participant name")
        for attribute, declaration in declared.items():
            setattr(self, attribute, _RemoteMethod(participant, declaration, send, blocks))
        self._title = f'{interface.__name__} at "{participant}"'

    def __repr__(self) -> str:
        return f"<Proxy for {self._title}>"


@dataclass(eq=False, repr=False)
class _RemoteMethod:
    _participant: str
    _declaration: Declaration
    _send: Callable[[Call], Any]
    _blocks: bool

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if not (self._blocks or inspect.iscoroutinefunction(self._declaration.function)):
            # No type checker would miss the `await`, and without it nothing is sent.
            raise TypeError(
                f"{self._declaration.title} is a plain `def`, and this client does not block. "
                "Declare it `async def`, or use `await client.send(Call.of(method, …))`."
            )
        return self._send(self.as_call(*arguments, **keywords))

    def as_call(self, /, *arguments: Any, **keywords: Any) -> Call:
        declaration = self._declaration
        try:
            by_name = declaration.signature.bind(*arguments, **keywords).arguments
        except TypeError as error:
            raise TypeError(f"{declaration.title}: {error}.") from None
        returns = declaration.hints.get("return", Any)
        return Call(self._participant, declaration.name, by_name, returns)
