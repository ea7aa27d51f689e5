"""Several daemons on one log in PostgreSQL."""
