"""Text for a terminal."""

import click


def safe(text: str, width: int = 2_000) -> str:
    """Users' text, with nothing that a terminal would act on."""
    text = text if len(text) <= width else f"{text[: width - 3]}..."
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def duration(milliseconds: float) -> str:
    for unit, size_ms in (("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1_000)):
        if milliseconds >= size_ms:
            return f"{milliseconds / size_ms:.1f}{unit}"
    return f"{milliseconds:.0f}ms"


def print_facts(facts: dict[str, object]) -> None:
    """Leaves out those that are empty."""
    width = max(map(len, facts)) + 2
    for title, text in facts.items():
        if text:
            click.echo(f"{title + ':':<{width}}{safe(str(text))}")
