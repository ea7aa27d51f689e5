"""What HTTP's methods and statuses mean for a transaction."""

# These change nothing at the server.
SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE"})
# These mean "not done here: repeat it there".
REPEAT_ELSEWHERE = (307, 308)
