"""The participant's side: attaches, runs methods, votes and applies decisions."""
