"""The DB-API objects that the application is given in a branch, by SQLAlchemy or by Django."""
