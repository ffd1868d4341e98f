"""The exceptions, and the protocol's codes that lead to each."""

from collections.abc import Mapping
from typing import Any


class BulkheadError(Exception):
    """Any failure that the server reports, or of the connection to it.

    `code` is the protocol's, and `field` is the path of the request's field at fault.
    """

    def __init__(
        self,
        message: str,
        code: str = "system",
        field: str | None = None,
        details: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.field = field
        self.details = dict(details or {})


class InvalidRequestError(BulkheadError):
    """Sending the same again would fail again."""


class ContextError(InvalidRequestError):
    """The prompt does not fit. `details` has `prompt_tokens` and `context`."""


class BusyError(BulkheadError):
    """A queue is full; try again later."""


class DeadlineError(BulkheadError):
    """`deadline_ms` has passed, or the stream was left unread for the server's --timeout."""


class UnavailableError(BulkheadError):
    """There is no server, or it has ended or cannot serve."""


class DeniedError(BulkheadError):
    """This user or key may not do that."""


_CLASSES: dict[str, type[BulkheadError]] = {
    "invalid": InvalidRequestError,
    "unsupported": InvalidRequestError,
    "not_found": InvalidRequestError,
    "too_large": InvalidRequestError,
    "context": ContextError,
    "busy": BusyError,
    "deadline": DeadlineError,
    "unavailable": UnavailableError,
    "denied": DeniedError,
}


def error_of(
    code: str, message: str, field: str | None = None, details: Mapping[str, Any] | None = None
) -> BulkheadError:
    return _CLASSES.get(code, BulkheadError)(message, code, field, details)
