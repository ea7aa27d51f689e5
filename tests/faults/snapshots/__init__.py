"""Snapshots of a ledger on PostgreSQL and MariaDB, under real faults."""
