"""The names of partitions, such as "bank/3-of-8". The part before the slash is their group."""

import re
from typing import NamedTuple

MAX_PARTITIONS = 1_024

_NAME = re.compile(r"(.+)/(0|[1-9][0-9]{0,3})-of-([1-9][0-9]{0,3})")


class Layout(NamedTuple):
    """How a name is spread. With a size of 0 it is one plain participant."""

    group: str
    size: int

    def names(self) -> list[str]:
        return [f"{self.group}/{n}-of-{self.size}" for n in range(self.size)] or [self.group]

    def __str__(self) -> str:
        return f"{self.size or 'no'} partition{'' if self.size == 1 else 's'}"


def layout_of(name: str) -> Layout:
    match = _NAME.fullmatch(name)
    if match and int(match[2]) < int(match[3]) <= MAX_PARTITIONS:
        return Layout(match[1], int(match[3]))
    return Layout(name, 0)


def covers(identity: str, participant: str) -> bool:
    """Whether it is that participant's name, or its group's."""
    return identity == participant or identity == layout_of(participant).group
