"""Reads the manual's code blocks, so that tests run what users are shown."""

import re

from tests.support.paths import ROOT


def blocks(page, heading, language="sh"):
    """Those between this heading of a page in docs/operate and the next heading of any level."""
    text = (ROOT / "docs/operate" / page).read_text()
    found, current = [], None
    for match in re.finditer(r"^#+ (.*?)$|^( *)```(\w*)\n(.*?)^ *```$", text, re.M | re.S):
        title, indent, kind, body = match.groups()
        if title is not None:
            current = title
        elif (current, kind) == (heading, language):
            found.append(re.sub(f"(?m)^{indent}", "", body))
    assert found, f"{page} has no {language} block under {heading!r}"
    return found
