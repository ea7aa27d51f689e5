"""The gRPC face of the coordinator: thin adapters on the engine."""
