"""A FastAPI application on two databases. `shop` knows nothing of txcoord, and `app` adds it."""
