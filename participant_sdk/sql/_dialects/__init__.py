"""The SQL that txcoord sends, to PostgreSQL and to MariaDB or MySQL."""
