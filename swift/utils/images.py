"""Downloading an image file, and decoding it as a model is to see it."""

import asyncio
import io
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from swift.utils.errors import UserError

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # for some others, Pillow runs a program
MAX_DOWNLOAD_BYTES = 64 * 2**20
DOWNLOAD_TIMEOUT_SECONDS = 30


def open_image(file: bytes, max_pixels: int | None) -> Any:
    """Upright, on white where it is transparent, and no larger than the limit."""
    from PIL import Image, ImageOps  # here, so that text is trained without it

    try:
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(file), formats=FORMATS))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"an image is damaged, too large, or not one of {', '.join(FORMATS)} ({error})") from error
    scale = math.sqrt((max_pixels or math.inf) / (image.width * image.height))
    return image.resize((max(1, int(image.width * scale)), max(1, int(image.height * scale)))) if scale < 1 else image


def download_image(url: str) -> bytes:
    """Raises OSError on any failure. Its event loop has a thread of its own, since the caller's may be running one."""
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(asyncio.run, _fetch_image(url)).result()


async def _fetch_image(url: str) -> bytes:
    """Asynchronous because httpx's own timeouts apply to each read, and only cancellation bounds the whole request."""
    import httpx

    content = bytearray()
    try:
        async with (
            asyncio.timeout(DOWNLOAD_TIMEOUT_SECONDS),
            httpx.AsyncClient(follow_redirects=True, timeout=None) as client,
            client.stream("GET", url) as response,
        ):
            async for chunk in response.raise_for_status().aiter_bytes():
                content += chunk
                if len(content) > MAX_DOWNLOAD_BYTES:
                    raise OSError(f"it is over {MAX_DOWNLOAD_BYTES // 2**20} MiB")
    except TimeoutError as error:
        raise OSError(f"the download timed out after {DOWNLOAD_TIMEOUT_SECONDS} s") from error
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise OSError(str(error)) from error
    return bytes(content)
