"""The errors that a client is told about."""

_CLIENT_CLOSED_REQUEST = 499
"""nginx's status for it. No client ever sees it, but the log and the metrics do."""


class APIError(Exception):
    """Becomes an HTTP error, in the shape of its route. `param` names the request's field that is at fault."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


def client_disconnected() -> APIError:
    return APIError(_CLIENT_CLOSED_REQUEST, "client_disconnected", "The client has disconnected.")


def shutting_down() -> APIError:
    return APIError(503, "shutting_down", "The server is shutting down.")
