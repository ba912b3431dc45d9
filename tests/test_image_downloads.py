"""An image download has one deadline for the whole request."""

import asyncio
import contextlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from swift.utils import images

HEADERS = b"HTTP/1.0 200 OK\r\nContent-Length: 40\r\n\r\n"
RESPONSE = HEADERS + b"x" * 40


class SlowHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        """The path is the number of bytes to send at once. The rest follow one at a time."""
        offset = int(self.path[1:])
        with contextlib.suppress(ConnectionError):
            self.wfile.write(RESPONSE[:offset])
            for byte in RESPONSE[offset:]:
                time.sleep(0.1)
                self.wfile.write(bytes([byte]))


@pytest.fixture(scope="module")
def server_url():
    with ThreadingHTTPServer(("127.0.0.1", 0), SlowHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("offset", [0, len(HEADERS)], ids=["headers", "body"])
def test_a_slow_response_times_out(server_url, monkeypatch, offset):
    monkeypatch.setattr(images, "DOWNLOAD_TIMEOUT_SECONDS", 0.5)
    with pytest.raises(OSError, match=r"timed out after 0\.5 s"):
        images.download_image(f"{server_url}/{offset}")


def test_a_download_works_inside_an_event_loop(server_url):
    async def call_download():
        return images.download_image(f"{server_url}/{len(RESPONSE)}")

    assert asyncio.run(call_download()) == b"x" * 40


def test_an_oversized_response_is_refused(server_url, monkeypatch):
    monkeypatch.setattr(images, "MAX_DOWNLOAD_BYTES", 39)
    with pytest.raises(OSError, match="it is over"):
        images.download_image(f"{server_url}/{len(RESPONSE)}")
