"""Two-phase commit on a database, whichever its dialect and its driver."""
