"""Database URLs: how to connect to one, and how to show one without its password."""

from txcoord.storage.database_url._libpq import UnusableOption, connect_asyncpg
from txcoord.storage.database_url._passwords import describe_error, without_password

__all__ = ["UnusableOption", "connect_asyncpg", "describe_error", "without_password"]
