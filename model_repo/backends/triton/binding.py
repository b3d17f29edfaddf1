"""What the classes of Triton's API share: its exception, and its checks of arguments."""

from collections.abc import Mapping

from tercet.scheduler.messages import Parameters


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


def as_text(value: object, what: str) -> str:
    """Convert bytes and NumPy's strings to `str`, since Triton takes both in place of text."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a str, not {type(value).__name__}")
    return str.__str__(value)


def checked_parameters(parameters: Parameters) -> Parameters:
    if not isinstance(parameters, Mapping):  # Triton names a dict as its C++ compiler does.
        raise TritonModelException(f"Expect N8pybind114dictE, got {type(parameters)}")
    checked: Parameters = {}
    for key, value in parameters.items():
        kind = next((kind for kind in (bool, int, float, str) if isinstance(value, kind)), None)
        if not isinstance(key, str):
            raise TritonModelException(
                f"Expect parameters keys to have type str, found type {type(key)}"
            )
        if kind is None:
            raise TritonModelException(
                f"Expect parameters values to have type bool/int/str, found type {type(value)}"
                f" for {key!r}"
            )
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise TritonModelException(f"parameter {key!r} does not fit in 64 bits")
        f"{key}{value}".encode()  # Refuse a lone surrogate here, where the model can be blamed.
        # The link takes no subclass, such as NumPy's strings and floats.
        checked[as_text(key, "a key")] = as_text(value, key) if kind is str else kind(value)
    return checked
