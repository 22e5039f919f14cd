"""The Flask application and its access control: token, Host and Origin checks, and security headers.

Every URL path starts with a secret token. It is not stored in a cookie, because a browser would send the cookie to
every other server on this host.
"""

import secrets
from collections.abc import Iterable
from urllib.parse import urlsplit
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment
from wsgiref.util import shift_path_info

from flask import Flask, Response, jsonify, request
from pydantic import ValidationError
from werkzeug.exceptions import Forbidden, HTTPException, RequestEntityTooLarge

from medspark.core.credentials import redact_credentials
from medspark.core.errors import MedsparkError, UserError
from medspark.web import collection_routes, review_routes
from medspark.web.app_state import AppState
from medspark.web.review_routes import UPLOAD_LIMIT_MB

UPLOAD_LIMIT_BYTES = UPLOAD_LIMIT_MB * 10**6

_LOOPBACK_NAMES = ("127.0.0.1", "localhost", "::1")
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; media-src blob:; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def create_app(app_state: AppState, token: str) -> WSGIApplication:
    """Return the WSGI application, which responds with 403 unless the first path segment equals `token`."""
    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = UPLOAD_LIMIT_BYTES
    app.extensions["medspark"] = app_state
    app.register_blueprint(collection_routes.routes)
    app.register_blueprint(review_routes.routes)
    app.before_request(_check_host_and_origin)
    app.after_request(_add_security_headers)
    for error_type in (MedsparkError, OSError, ValidationError, HTTPException):
        app.register_error_handler(error_type, _create_error_response)

    def dispatch_request(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if secrets.compare_digest((shift_path_info(environ) or "").encode(), token.encode()):
            return app(environ, start_response)
        response = Response(
            "Open the address that `medspark serve` printed. It is new at every start.", 403, _SECURITY_HEADERS
        )
        return response(environ, start_response)

    return dispatch_request


def _check_host_and_origin() -> None:
    """Reject DNS rebinding and cross-origin requests. Any port is accepted in Host, so that tunnels work."""
    if urlsplit(f"//{request.host}").hostname not in _LOOPBACK_NAMES:
        raise Forbidden("This server answers only to 127.0.0.1 and localhost.")
    if request.origin not in (None, f"http://{request.host}"):
        raise Forbidden("This server answers only to its own page.")


def _add_security_headers(response: Response) -> Response:
    response.headers.update(_SECURITY_HEADERS)
    return response


def _create_error_response(error: Exception) -> tuple[Response, int]:
    """Return a JSON body with the key `error`, and the HTTP status code for `error`."""
    if isinstance(error, RequestEntityTooLarge):
        return jsonify(error=f"A clip may have at most {UPLOAD_LIMIT_MB} MB."), 413
    if isinstance(error, HTTPException):
        return jsonify(error=error.description), error.code or 500
    if isinstance(error, ValidationError):
        first_error = error.errors()[0]
        return jsonify(error=f"{'.'.join(map(str, first_error['loc'])) or 'The request'}: {first_error['msg']}."), 400
    return jsonify(error=redact_credentials(str(error))), 400 if isinstance(error, UserError) else 500
