"""What the daemon and the SDK both need from their process."""
