"""Sagas, external methods and the ways to reach them."""
