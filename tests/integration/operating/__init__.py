"""The operator's commands, backups, the status page, dashboards and traces."""
