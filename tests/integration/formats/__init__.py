"""Stored formats: what the first release wrote, and how a format changes."""
