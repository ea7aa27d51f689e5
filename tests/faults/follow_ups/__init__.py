"""Enqueued calls and saga functions on real processes, under kills."""
