"""A Django application whose orders and invoices are in two databases."""
