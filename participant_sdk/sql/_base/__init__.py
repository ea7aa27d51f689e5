"""What all of the SQL resource shares: a connection, a branch, and their names and statements."""
