"""Makes users' text safe to print."""


def printable(text: str) -> str:
    """Escapes control characters, so that a name cannot move a terminal's cursor."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
