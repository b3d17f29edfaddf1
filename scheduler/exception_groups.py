"""Takes an error out of the exception groups that nurseries have put around it."""


def unwrap_group(error: BaseException, *, first: bool = False) -> BaseException:
    """Return the one error inside. A group of several stays whole, unless `first` is true."""
    while isinstance(error, BaseExceptionGroup) and (first or len(error.exceptions) == 1):
        error = error.exceptions[0]
    return error
