"""Remove object store credentials from text and from exceptions.

Clients put the request URL in their error messages, and servers echo signatures and tokens in their error responses.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote, unquote

_PLACEHOLDER = "REDACTED"
_SECRET_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AZURE_CLIENT_SECRET",
    "AZURE_STORAGE_ACCOUNT_KEY",
    "AZURE_STORAGE_SAS_TOKEN",
)
_MIN_SECRET_LENGTH = 8  # Shorter values, such as an emulator's "test", also occur in ordinary text.

# The patterns cover credentials that are not in this process's environment: those from a profile or an instance role,
# and rotated ones in stored messages. Each matches the text that precedes a secret.
_SECRET_PREFIXES = (
    r"(?:[?&]|&amp;|%3F|%26)(?:sig|access_token)(?:=|%3D)",  # Azure SAS, OAuth
    r"\bx-(?:amz|goog)-(?:signature|credential|security-token)['\"]?(?:=|%3D|: ?)['\"]?",  # query or header
    r"\b(?:Signature|Credential|AWSAccessKeyId|AccountKey|SharedAccessSignature)=",
    r"\b(?:access_token|refresh_token|client_secret|private_key)\\?['\"]: ?\\?['\"]",  # JSON
    r"\b(?:Authorization['\"]?: ?['\"]?Bearer |Bearer (?=[\w.~+/-]{20})|SharedKey \w+:)",
    r"<(?:Token-\d+|SignatureProvided|AWSAccessKeyId)>",  # S3's error document
    r"MAC signature found in the HTTP request '",  # Azure's error document
    r"\bya29\.",  # Google's access tokens
)
_SECRET = re.compile(rf"({'|'.join(_SECRET_PREFIXES)})[\w%+/=~-]+(?:\.[\w%+/=~-]+)*", re.IGNORECASE)
# S3 repeats the canonical request, which includes the session token, in hexadecimal.
_HEX_REQUEST = re.compile(r"(<(?:CanonicalRequest|StringToSign)Bytes>)[0-9a-fA-F ]+")


def redact_credentials(text: str) -> str:
    """Return `text` with every key, token and signature replaced by `REDACTED`."""
    for secret in _list_environment_secrets():
        text = text.replace(secret, _PLACEHOLDER)
    for pattern in (_SECRET, _HEX_REQUEST):
        text = pattern.sub(rf"\1{_PLACEHOLDER}", text)
    return text


def _list_environment_secrets() -> list[str]:
    """Return the secrets in the environment, both plain and percent-encoded."""
    values = (os.environ.get(name, "") for name in _SECRET_VARIABLES)
    # Only the signature of a SAS token is secret. Its expiry time and permissions explain most failures.
    secrets = [match[1] if (match := re.search(r"(?:^|[?&])sig=([^&]*)", value)) else value for value in values]
    encodings = (form for secret in secrets for form in (secret, unquote(secret), quote(unquote(secret), safe="")))
    return [form for form in encodings if len(form) >= _MIN_SECRET_LENGTH]


@contextmanager
def redact_errors() -> Iterator[None]:
    """Redact any exception that leaves the block, and those chained to it. Also works as a decorator.

    Exceptions are modified in place, so they keep their type, `errno` and traceback.
    """
    try:
        yield
    except BaseException as error:
        _redact_exception(error, visited_ids=set())
        raise


def _redact_exception(error: BaseException | None, visited_ids: set[int]) -> None:
    if error is None or id(error) in visited_ids:
        return
    visited_ids.add(id(error))
    error.args = tuple(redact_credentials(value) if isinstance(value, str) else value for value in error.args)
    if isinstance(error, OSError) and isinstance(error.strerror, str):
        error.strerror = redact_credentials(error.strerror)
    _redact_exception(error.__cause__, visited_ids)
    _redact_exception(error.__context__, visited_ids)
