"""Failures that name the broken promise. `assert` would vanish under -O."""


def expect(actual: object, expected: object, what: str) -> None:
    if actual != expected:
        raise AssertionError(f"{what}: expected {expected!r:.300}, but got {actual!r:.300}.")


def require(holds: object, promise: str) -> None:
    if not holds:
        raise AssertionError(promise)
