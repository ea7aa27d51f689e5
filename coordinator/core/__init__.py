"""The protocol, with no I/O: events and the time go in, effects come out. Start at `core.py`."""
