"""A shop of two services, each with its own database. Run `make shop`."""
