"""`SQLAlchemy`, and how the sessions and connections of its engine join transactions."""
