"""Reporting the server's own failures. An exception's message may quote a prompt, so none is logged."""

import logging
import sqlite3
import traceback

from isobatch.errors import RequestError

log = logging.getLogger(__name__)


def report(doing: str, error: BaseException) -> RequestError:
    """Logs the failure, and returns what a client may be told of it."""
    if isinstance(error, OSError | sqlite3.OperationalError):
        reason = error.strerror if isinstance(error, OSError) else error.sqlite_errorname
        log.error("Storage failed while %s: %s. Check the disk that holds --data.", doing, reason)
        return RequestError("The server cannot use its disk. Try again later.", None, "storage_failed", 503)
    frames = traceback.extract_tb(error.__traceback__)[-4:]
    places = ", ".join(f"{frame.filename.rpartition('/')[2]}:{frame.lineno}" for frame in frames)
    log.error("%s while %s, at %s.", type(error).__name__, doing, places)
    return RequestError(f"The server failed while {doing}.", None, "server_error", 500)


def shutting_down() -> RequestError:
    return RequestError("The server is shutting down. Send the request again.", None, "shutting_down", 503)
