"""What the modules of Triton's API share: its exception, and its C++ binding's idea of text."""


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


def as_text(value: object, what: str) -> str:
    """Models pass elements of BYTES tensors, and NumPy's strings, wherever text is expected."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a str, not {type(value).__name__}")
    return str.__str__(value)
