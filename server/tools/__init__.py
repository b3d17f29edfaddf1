"""The cancellation lab: `tercet trace`, `tercet simulate`, `tercet stress` and test helpers."""
