"""Breaks one function of the product in memory, by recompiling it with a piece replaced."""

import __future__

import builtins
import contextlib
import dis
import inspect
import pkgutil
import re
from typing import NamedTuple


class DoesNotApply(Exception):
    """The product has changed, and the mutant must follow it."""


class Mutant(NamedTuple):
    name: str
    # "module:Class.function"
    target: str
    # Source that the function has exactly once. Any run of white space matches any other.
    old: str
    new: str
    # Features to force into each run, where only they can show the fault.
    needs: tuple[str, ...] = ()

    def compile(self):
        """The function, and the code to put in it."""
        try:
            function = pkgutil.resolve_name(self.target)
            function = inspect.unwrap(getattr(function, "fget", function))
        except (ImportError, AttributeError) as error:
            raise DoesNotApply(f"{self.target} is gone ({error})") from None
        pattern = r"\s+".join(map(re.escape, self.old.split()))
        source, found = re.subn(pattern, lambda _: self.new, inspect.getsource(function))
        if found != 1:
            raise DoesNotApply(f"{self.target} has `{self.old}` {found} times, not once")
        # A class around a method keeps its indentation, and its `super()`.
        is_method = source[0].isspace()
        flags = __future__.annotations.compiler_flag
        try:
            code = compile("class _:\n" * is_method + source, f"<{self.name}>", "exec", flags)
        except SyntaxError as error:
            raise DoesNotApply(f"the replacement does not fit {self.target} ({error})") from None
        for name in ("_", function.__name__)[not is_method :]:
            code = next(c for c in code.co_consts if inspect.iscode(c) and c.co_name == name)
        if unknown := _unknown_globals(code, function):
            raise DoesNotApply(f"the module of {self.target} has no {', '.join(unknown)}")
        return function, code

    @contextlib.contextmanager
    def applied(self):
        function, code = self.compile()
        original, function.__code__ = function.__code__, code
        try:
            yield
        finally:
            function.__code__ = original


def _unknown_globals(code, function):
    names = [i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"]
    return [n for n in names if n not in function.__globals__ and not hasattr(builtins, n)]
