"""What both ends of the wire need in order to speak it: ids, limits, failures and links."""
