"""Real daemons that share a log in PostgreSQL, and lose their leader."""
