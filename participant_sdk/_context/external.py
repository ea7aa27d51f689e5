"""Whether the running code is an external method's, and so may have effects that nothing undoes."""

from contextvars import ContextVar

external_variable: ContextVar[bool] = ContextVar("txcoord_external", default=False)
