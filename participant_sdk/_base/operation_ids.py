"""What an operation id is bound to: a namespace, a request and a function."""

import contextlib
import inspect
import sys
from collections.abc import Callable
from enum import Enum
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

from participant_sdk._base.errors import InvalidRequest
from participant_sdk._base.values import codec


class _Omitted(Enum):
    REQUEST = "not given"


# Unlike `request=None`, which says that the id alone stands for the request.
NO_REQUEST: object = _Omitted.REQUEST


class FullId(str):
    """An operation id that is already unique to its application, and so gets no namespace."""


class Namespace:
    """Keeps one application's operation ids and order keys apart, as "NAMESPACE/NAME"."""

    def __init__(self, name: str | None = None) -> None:
        if name is not None:
            codec.check_name(name, "namespace")
            if "/" in name:
                raise InvalidRequest(f'A namespace cannot hold a "/", as {name!r} does.')
        self._prefix = "" if name is None else f"{name}/"

    def full(self, name: str, what: str = "operation id") -> str:
        codec.check_name(name, what)
        if isinstance(name, FullId):
            return str(name)
        if self._prefix:
            codec.check_name(self._prefix + name, f"{what} with its namespace")
        return self._prefix + name

    def short(self, full_id: str) -> str:
        return full_id.removeprefix(self._prefix)


def name_of(function: Callable[..., object]) -> str:
    """A name that is the same in every process that runs this code.

    A general runner or wrapper is told apart by the functions that it was given.
    """
    names, seen, stack = [], set(), [function]
    while stack:
        function = inspect.unwrap(stack.pop())
        if id(function) not in seen:
            seen.add(id(function))
            stack += [
                f for f in _given(function) if isinstance(f, FunctionType | MethodType | partial)
            ]
            if isinstance(function, partial):
                stack.append(function.func)
            else:
                names.append(_own_name(function))
    return " ".join(names)


def _given(function: object) -> list[Any]:
    if isinstance(function, partial):
        return [*function.args, *function.keywords.values()]
    if not inspect.isfunction(function):
        return []
    given = list(function.__defaults__ or ())
    for cell in function.__closure__ or ():
        # A variable that has no value yet.
        with contextlib.suppress(ValueError):
            given.append(cell.cell_contents)
    return given


def _own_name(function: Callable[..., object]) -> str:
    if inspect.ismethod(function):
        # Subclasses that share one method do different work.
        owner = function.__self__
        kind = owner if isinstance(owner, type) else type(owner)
        return f"{_own_name(kind)}.{function.__name__}"
    if not hasattr(function, "__qualname__"):
        return _own_name(type(function))
    name = f"{_module_name(function.__module__)}.{function.__qualname__}"
    if function.__name__ == "<lambda>":
        code = function.__code__
        name += f"({','.join(sorted({*code.co_names, *code.co_freevars}))})"
    return name


def _module_name(name: str) -> str:
    """Every script is "__main__", and multiprocessing runs it again as "__mp_main__"."""
    if name not in ("__main__", "__mp_main__"):
        return name
    script = sys.modules[name]
    return script.__spec__.name if script.__spec__ else Path(getattr(script, "__file__", name)).stem
