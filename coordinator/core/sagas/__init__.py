"""Sagas: lists of steps, each of them a one-shot transaction with a commit hook.

`saga` says what a saga does next, `runner` when, and `attempt` ties each step to its commit.
"""
