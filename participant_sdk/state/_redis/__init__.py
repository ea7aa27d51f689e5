"""State storage in Redis, through the bridge."""
