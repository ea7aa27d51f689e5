"""The txcoord daemon."""
