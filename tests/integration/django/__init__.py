"""Django is set up once for a process, so these tests run a project of their own."""
