"""The ENGINE for PostgreSQL."""
