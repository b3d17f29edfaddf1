"""Parses `--metrics-config`, which chooses among Triton's metrics of latency."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

_SWITCHES = ("counter_latencies", "histogram_latencies", "summary_latencies")


@dataclass(slots=True)
class MetricsConfig:
    counter_latencies: bool = True
    histogram_latencies: bool = False
    summary_latencies: bool = False
    summary_quantiles: tuple[float, ...] = (0.5, 0.9, 0.95, 0.99, 0.999)

    @classmethod
    def parse(cls, entries: Iterable[str]) -> Self:
        """Parse the values of every `--metrics-config`. Raises `ValueError`."""
        config = cls()
        for entry in entries:
            name, _, value = entry.partition("=")
            if name == "summary_quantiles":
                config.summary_quantiles = _quantiles(value)
            elif name not in _SWITCHES:
                known = ", ".join(_SWITCHES)
                raise ValueError(f"unknown setting {name!r}; expected {known} or summary_quantiles")
            elif value.lower() in ("true", "false"):
                setattr(config, name, value.lower() == "true")
            else:
                raise ValueError(f"{name} must be true or false; got {value!r}")
        return config


def _quantiles(text: str) -> tuple[float, ...]:
    """Each error is checked and then not used, because every quantile is within 1%."""
    try:
        # Quotes reach the server when no shell starts it, as in a Kubernetes manifest.
        pairs = [pair.split(":") for pair in text.strip("\"'").split(",")]
        errors = {float(quantile): float(error) for quantile, error in pairs}
    except ValueError:
        errors = {}
    if not errors or not all(0 <= number <= 1 for number in (*errors, *errors.values())):
        raise ValueError(
            "summary_quantiles takes QUANTILE:ERROR pairs between 0 and 1, such as "
            f"0.5:0.05,0.99:0.001; got {text!r}"
        )
    return tuple(errors)
