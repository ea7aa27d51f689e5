"""Ties an operator's action to the report that it was decided on (rule 24)."""

import hashlib


def version_of(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def is_outdated(seen_version: str, version: str) -> bool:
    """A program that looked at no report names no version."""
    return seen_version not in ("", version)
