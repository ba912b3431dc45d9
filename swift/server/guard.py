"""Who may call the server, and how much they may send. It stands before every route."""

import hmac
import os
import socket
from typing import Any

from starlette.datastructures import URL, Headers
from starlette.responses import JSONResponse

from swift.arguments.engine_flags import API_KEY_VARIABLE, api_key
from swift.infer_engine.buckets import BUCKET_BYTES
from swift.infer_engine.user_key import is_loopback
from swift.utils.errors import UserError

MAX_REQUEST_BYTES = 2 * BUCKET_BYTES
HEALTH_PATHS = ("/health", "/health/")  # vLLM's and ms-swift's, which scripts poll


def listen(host: str, port: int) -> socket.socket:
    """Done before the model loads, so that a busy port fails at once and callers queue up in the meantime."""
    if not (is_loopback(host) or api_key()):
        raise UserError(
            f"--host {host} can be reached by others, so it needs a key. Set {API_KEY_VARIABLE} on both sides."
        )
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UserError(
            f"Cannot listen on {host}, port {port}: {os.strerror(error.errno or 0)}. Give another --port."
        ) from error


class Guard:
    def __init__(self, app: Any, key: str, is_user_key: bool) -> None:
        """`is_user_key` says that `key` is from the user's key file, and not from SWIFT_API_KEY."""
        self._app, self._key, self._is_user_key = app, key, is_user_key

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        refusal = (
            self._refusal(Headers(scope=scope), URL(scope=scope), scope["path"]) if scope["type"] == "http" else None
        )
        app = JSONResponse({"detail": refusal[1]}, refusal[0]) if refusal else self._app
        await app(scope, receive, send)

    def _refusal(self, headers: Headers, url: URL, path: str) -> tuple[int, str] | None:
        # A web page could otherwise read the health route through the user's browser.
        if self._is_user_key and ("origin" in headers or not is_loopback(url.hostname or "")):
            return 403, f"Without {API_KEY_VARIABLE}, only programs that call loopback are answered."
        is_public = self._is_user_key and path in HEALTH_PATHS
        given = headers.get("authorization", "").encode("latin-1")
        if not (is_public or hmac.compare_digest(given, f"Bearer {self._key}".encode())):
            return 401, "The key is missing or wrong."
        if "transfer-encoding" in headers:
            return 411, "A request must state its length."
        if int(headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
            return 413, f"A request may have at most {MAX_REQUEST_BYTES // 2**20} MiB."
        return None
