"""HTTP to a server that the user named, with a deadline and bounded retries. Failures come out as the user's errors."""

import time
from textwrap import shorten
from typing import Any

from swift.arguments.engine_flags import API_KEY_VARIABLE, RemoteFlags, api_key
from swift.infer_engine.user_key import get_key_path, is_loopback, read_user_key
from swift.utils.errors import UserError
from swift.utils.logger import get_logger

RETRY_SECONDS = 1.0
MAX_DROPPED_CALLS = 3  # more than that, and the call itself is probably what brings the server down
_PASSING_STATUSES = (429, 502, 503, 504)


class Connection:
    def __init__(self, url: str, role: str, flags: RemoteFlags) -> None:
        import httpx

        self.name, self._flags = f"The {role} at {url}", flags
        # No proxy from the environment: it would be given the key, and could not reach loopback.
        self._client, self._key = httpx.Client(base_url=url, trust_env=False), api_key()

    def call(self, method: str, path: str, *, is_quick: bool = False, may_be_missing: bool = False, **body: Any) -> Any:
        """The response, or None for a route that `may_be_missing` and is. Every call of ours is safe to repeat."""
        import httpx

        retry_timeout, give_up_at, dropped = self._flags.vllm_server_timeout, None, 0
        flag, seconds = (
            ("vllm_server_timeout", retry_timeout)
            if is_quick
            else ("server_request_timeout", self._flags.server_request_timeout)
        )
        while True:
            try:
                response = self._send(
                    method, path, timeout=httpx.Timeout(seconds, connect=min(10, retry_timeout)), **body
                )
                if response.status_code not in _PASSING_STATUSES:
                    return None if may_be_missing and response.status_code == 404 else self._checked(response)
                cause = f"status {response.status_code}"
            except (httpx.ReadTimeout, httpx.WriteTimeout) as error:
                raise UserError(f"{self.name} did not answer within {seconds:g} s (--{flag}).") from error
            except httpx.TransportError as error:
                cause = str(error) or type(error).__name__
                dropped += not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            if give_up_at is None:
                give_up_at = time.monotonic() + retry_timeout
                get_logger().info("%s is not answering (%s). Waiting up to %g s.", self.name, cause, retry_timeout)
            if time.monotonic() >= give_up_at or dropped > MAX_DROPPED_CALLS:
                raise UserError(f"{self.name} stayed away ({cause}). Start it, or raise --vllm_server_timeout.")
            time.sleep(min(RETRY_SECONDS, retry_timeout))

    def json(self, method: str, path: str, **options: Any) -> Any:
        response = self.call(method, path, **options)
        try:
            return None if response is None else response.json()
        except ValueError:
            if options.get("may_be_missing"):
                return None
            raise UserError(f"{self.name} did not answer {path} with JSON. Check the address.") from None

    def _send(self, method: str, path: str, **options: Any) -> Any:
        """The user's key file is read on a 401 from loopback: the server may create it after the trainer starts."""

        def send_with_key(key: str) -> Any:
            headers = {b"Authorization": f"Bearer {key}".encode()} if key else {}
            return self._client.request(method, path, headers=headers, **options)

        response = send_with_key(self._key)
        if response.status_code == 401 and is_loopback(self._client.base_url.host) and (key := read_user_key()):
            response = send_with_key(key)
            if response.status_code != 401:
                self._key = key
        return response

    def _checked(self, response: Any) -> Any:
        if response.status_code == 401:
            raise UserError(
                f"{self.name} refused the key. Set {API_KEY_VARIABLE} to the same value on both sides. Without it, "
                f"both must be on loopback and share the key file {get_key_path()}."
            )
        if not response.is_success:
            raise UserError(f"{self.name} answered {response.status_code}: {shorten(response.text[:2000], 600)}")
        return response
