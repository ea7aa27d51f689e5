"""A transaction from its first request to its last acknowledgement. Start at `deciding.py`."""
