"""Carries values as JSON, so that each reads back as it was written or is refused."""
