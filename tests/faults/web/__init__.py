"""The web examples on real servers with several workers."""
