"""How JSON shows that a field of a Pydantic model was not set, and holds its default."""

# Precedes the field's value. Any other reader sees only white space.
MARK = "\t \t"


def into_keys(text: str) -> str:
    """Moves each mark into its key, as a final NUL. No JSON string holds a bare tab."""
    return text.replace(f'":{MARK}', '\\u0000":')
