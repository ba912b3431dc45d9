"""The ways that people give a row's images, to the one that rewards and templates get: {"bytes", "path"} records."""

import base64
import binascii
import os
from pathlib import Path
from typing import Any

from swift.dataset.messages import structured
from swift.rl_core.pictures import IMAGE_TAG
from swift.rl_core.requests import Messages
from swift.utils.errors import UserError

LONGEST_PATH = 4096
_BASE64_STARTS = ("data:image/", "iVBORw0KGg", "/9j/", "R0lGOD", "UklGR")  # a data URL, PNG, JPEG, GIF, WebP


def standard_images(column: Any, messages: Messages, beside: Path) -> list[Any]:
    """Takes the images out of the messages too, and gives each image that has no tag one at the start."""
    if isinstance(column, str) and column.lstrip().startswith("["):
        column = structured(column, "images", list)
    given = [one for one in (column if isinstance(column, list | tuple) else [column]) if one not in (None, "")]
    inline = [one for message in messages for one in message.pop("images", ())]
    images = [_standard_image(one, beside) for one in inline or given]
    tags = sum(message["content"].count(IMAGE_TAG) for message in messages) if images else 0
    if tags > len(images):
        raise UserError(f"it has {tags} {IMAGE_TAG} tags, but {len(images)} images")
    if first := next((message for message in messages if message["role"] == "user"), None):
        first["content"] = IMAGE_TAG * (len(images) - tags) + first["content"]
    return images


def _standard_image(image: Any, beside: Path) -> Any:
    if hasattr(image, "getpixel"):  # PIL's
        return image
    if isinstance(image, dict):
        image = next(filter(None, map(image.get, ("bytes", "path", "url"))), None)
    if isinstance(image, str) and image.startswith(_BASE64_STARTS) and not os.path.isfile(image[:LONGEST_PATH]):
        try:
            image = base64.b64decode(image.rpartition(",")[2])
        except binascii.Error as error:
            raise UserError(f"an image is not valid base64 ({error})") from error
    if isinstance(image, bytes):
        return {"bytes": image, "path": None}
    if not isinstance(image, str | Path):
        raise UserError(f"an image must be a path, a URL, base64 or bytes, not {type(image).__name__}")
    if str(image).startswith(("http://", "https://")):
        return {"bytes": None, "path": image}
    folders = (os.environ.get("ROOT_IMAGE_DIR", ""), beside)
    if found := next(
        filter(
            os.path.isfile, (Path(folder, os.path.expanduser(str(image).removeprefix("file://"))) for folder in folders)
        ),
        None,
    ):
        return {"bytes": None, "path": str(found)}
    raise UserError(f"there is no image file {str(image)[:200]}, here or beside the dataset")
