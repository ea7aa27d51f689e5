"""Recently used committed values, within a bound on their bytes."""

# What a dict slot and two string headers cost.
_ENTRY_BYTES = 150


class Cache:
    """Two generations: a value that is not used during a whole one is dropped."""

    def __init__(self, size_bytes: int) -> None:
        self._generation_bytes = size_bytes // 2
        self._young: dict[str, str] = {}
        self._old: dict[str, str] = {}
        self._young_bytes = 0

    def get(self, key: str) -> str | None:
        value = self._young.get(key)
        if value is None and (value := self._old.get(key)) is not None:
            self.put(key, value)
        return value

    def put(self, key: str, value: str) -> None:
        previous = self._young.get(key)
        if previous is None:
            self._old.pop(key, None)
            self._young_bytes += _ENTRY_BYTES + len(key) + len(value)
        else:
            self._young_bytes += len(value) - len(previous)
        self._young[key] = value
        if self._young_bytes > self._generation_bytes:
            self._old, self._young, self._young_bytes = self._young, {}, 0
