"""Sagas that are written as functions."""
