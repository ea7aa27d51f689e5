"""Where the running code stands: its transaction, its saga step and its event loop."""
