"""A database of Django's settings as a resource."""
