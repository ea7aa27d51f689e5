"""The story of a run. Lines are formatted only when somebody reads them."""

import re

from google.protobuf import text_format
from google.protobuf.message import Message

_TRANSACTION_ID = re.compile(r"[0-9a-f]{16}-[0-9a-f]{12}-[0-9a-f]{20}")


class Trace:
    def __init__(self, scheduler):
        self._scheduler = scheduler
        self._entries = []
        self._names = {}

    def note(self, who, template, *values):
        """The values must not change afterwards."""
        self._entries.append((self._scheduler.now_s, who, template, values))

    def lines(self):
        return [
            f"{time_s:10.6f} {who!s:<15} {self.shorten(template.format(*map(_show, values)))}"
            for time_s, who, template, values in self._entries
        ]

    def shorten(self, text):
        """Calls transactions T1, T2 and so on, in the order in which they first appear."""
        return _TRANSACTION_ID.sub(
            lambda match: self._names.setdefault(match[0], f"T{len(self._names) + 1}"), text
        )


def _show(value):
    if isinstance(value, Message):
        return text_format.MessageToString(value, as_one_line=True).replace('\\"', "'")
    return value
