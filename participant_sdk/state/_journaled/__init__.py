"""State storage on rows that cannot all be written at once. A journal makes the writes atomic."""
