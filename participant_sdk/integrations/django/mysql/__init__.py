"""The ENGINE for MariaDB and MySQL."""
