"""Runs the core: one epoch after another, on any log and any links."""
