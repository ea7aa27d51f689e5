"""Real faults on SQL participants, their replicas and their database servers."""
