"""SQL databases as resources. Each needs a driver, so each is imported on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from participant_sdk.sql._base.tables import ddl

if TYPE_CHECKING:
    from participant_sdk.sql._postgres.resource import Postgres
    from participant_sdk.sql._sqlalchemy.resource import SQLAlchemy

__all__ = ["Postgres", "SQLAlchemy", "ddl"]

_EXTRAS = {"Postgres": "postgres", "SQLAlchemy": "sqlalchemy"}


def __getattr__(name: str) -> Any:
    if name not in _EXTRAS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"{__name__}._{_EXTRAS[name]}.resource"), name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"participant_sdk.sql.{name} needs the package {error.name}. "
            f'In the txcoord folder, run: pip install ".[{_EXTRAS[name]}]"',
            name=error.name,
        ) from None
