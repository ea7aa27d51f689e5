"""Makes an HTTP request with an Idempotency-Key take effect once, whatever serves it."""
