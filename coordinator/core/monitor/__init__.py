"""What an operator can see. It is worked out when asked for, so transactions pay nothing for it."""
