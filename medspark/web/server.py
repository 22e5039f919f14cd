"""`serve`: run the web server on the loopback interface. It starts no JVM."""

import logging
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Unpack

from flask import g, has_request_context
from waitress.server import create_server

from medspark.config import Options
from medspark.core.errors import UserError
from medspark.core.location import PathLike
from medspark.core.option_names import format_option
from medspark.decoding.client import warm_up_worker
from medspark.web.app import UPLOAD_LIMIT_BYTES, create_app
from medspark.web.app_state import AppState

_LOOPBACK = "127.0.0.1"
_THREAD_COUNT = 12  # A browser opens six connections, and some block on the decoder.


def serve(
    workspace: PathLike, *, port: int = 0, announce: Callable[[str], None] = print, **options: Unpack[Options]
) -> None:
    """Serve the page until Ctrl-C.

    Args:
        workspace: The path or URI of the workspace.
        port: The TCP port. 0 selects a free one.
        announce: Called once with the page's URL, which includes the access token.
        options: Settings, which also apply to training that is started from the page.
    """
    if not 0 <= port <= 65_535:
        raise UserError(f"{format_option('port')} must be between 0 and 65535, but is {port}.")
    app_state, token = AppState(workspace, options), secrets.token_urlsafe(24)
    try:
        server = create_server(
            create_app(app_state, token),
            host=_LOOPBACK,
            port=port,
            threads=_THREAD_COUNT,
            max_request_body_size=UPLOAD_LIMIT_BYTES + 1,
        )
    except OSError as error:
        raise UserError(
            f"Port {port} cannot be used ({error.strerror}): omit {format_option('port')}, or choose another port."
        ) from None
    threading.Thread(target=warm_up_worker, args=(None, 0), daemon=True).start()
    try:
        with _collect_request_warnings():
            announce(f"http://{_LOOPBACK}:{server.effective_port}/{token}/")  # type: ignore[union-attr]
            server.run()
    finally:
        app_state.training_job.stop()
        server.close()


class _RequestWarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if _is_request_warning(record):
            g.setdefault("notes", []).append(record.getMessage())


def _is_request_warning(record: logging.LogRecord) -> bool:
    return has_request_context() and record.levelno == logging.WARNING


@contextmanager
def _collect_request_warnings() -> Iterator[None]:
    """Collect the warnings of a request for its response, instead of repeating them on stderr after every verdict."""

    def is_terminal_record(record: logging.LogRecord) -> bool:
        return not _is_request_warning(record)

    log, warning_handler = logging.getLogger("medspark"), _RequestWarningHandler()
    existing_handlers = list(log.handlers)
    for handler in existing_handlers:
        handler.addFilter(is_terminal_record)
    log.addHandler(warning_handler)
    try:
        yield
    finally:
        log.removeHandler(warning_handler)
        for handler in existing_handlers:
            handler.removeFilter(is_terminal_record)
