"""The caller's side: begins transactions, makes calls, commits and retries."""
