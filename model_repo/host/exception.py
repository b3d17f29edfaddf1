"""The exception of Triton's Python backend, for the modules that make up its API."""


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)
