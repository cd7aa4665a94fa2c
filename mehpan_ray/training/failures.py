"""How a fit's exception is reported."""

_MAX_CAUSE_LENGTH = 200


def describe_exception(error: BaseException) -> str:
    """Return the type of `error` and the start of its message, on one line."""
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:_MAX_CAUSE_LENGTH].removesuffix(": ")
