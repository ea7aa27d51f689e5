"""`Postgres`, and the connection that it gives to the application."""
