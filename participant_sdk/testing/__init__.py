"""Tools for testing code that uses txcoord."""
