"""Tokens, what each may do, and the record of what operators did."""
