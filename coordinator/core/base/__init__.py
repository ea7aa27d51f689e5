"""What every part of the core uses: time, effects, the log's records and history, and limits."""
