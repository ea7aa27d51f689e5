"""Pools of connections, one kind for each library that reaches a database."""
