"""What all of the SDK stands on: errors, values, and the stream to the coordinator."""
