"""What HTTP middleware does with a request, written once for ASGI, WSGI and Django."""
