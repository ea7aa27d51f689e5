"""Real processes whose state stores are in Azure Table or Redis."""
