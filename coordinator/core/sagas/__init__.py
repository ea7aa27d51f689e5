"""Sagas and enqueued calls. Each step is a one-shot transaction with a commit hook.

`saga` says what a saga does next, `runner` when, and `attempt` ties each step to its commit.
An enqueued call is a saga of one step that cannot turn back.
"""
