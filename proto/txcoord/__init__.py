"""The wire contract (`txcoord.v1`), and what both of its ends need to speak it."""
