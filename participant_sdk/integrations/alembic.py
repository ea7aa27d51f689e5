"""Keeps `alembic revision --autogenerate` from dropping txcoord's own tables."""

__all__ = ["include_name"]


def include_name(name: str | None, type_: str, parent_names: object) -> bool:
    """For `context.configure()`. It hides the tables that are named txcoord_*."""
    return not (type_ == "table" and (name or "").startswith("txcoord_"))
