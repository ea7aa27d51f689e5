"""What HTTP's methods, statuses and schemes mean for a transaction."""

# These change nothing at the server.
SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE"})
# These mean "not done here: repeat it there".
REPEAT_ELSEWHERE = (307, 308)
DEFAULT_PORTS = {"http": 80, "https": 443}
