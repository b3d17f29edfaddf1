"""Users' text, made safe to print."""


def printable(value: object, *, keep: str = "\n") -> str:
    """Spell out each character that a terminal would act on, except those in `keep`."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in str(value))
