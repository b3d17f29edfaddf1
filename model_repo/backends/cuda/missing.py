"""The errors for a machine that lacks something that a CUDA model needs."""


class Missing(Exception):
    """This machine cannot run kernels. It is no fault of the model's."""

    def __init__(self, what: str, hint: str) -> None:
        super().__init__(what)
        self.what = what
        self.hint = hint


class Unusable(Missing):
    """Every part is installed, but they do not work together. That is worth a warning."""
