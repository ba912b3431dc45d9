"""A prompt's images through the model's own processor, within the run's limit on their size."""

import hashlib
import io
import math
import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from torch import Tensor

from swift.rl_core.pictures import IMAGE_TAG, KEY_BYTES, Example, Pictures
from swift.rl_core.requests import Messages
from swift.utils.errors import UserError
from swift.utils.images import download_image, open_image
from swift.utils.logger import get_logger


class PictureReader:
    def __init__(self, processor: Any, max_pixels: int | None) -> None:
        self.processor, own = processor, processor.image_processor
        # Gemma's processor has the token that opens an image under this name.
        self.token_id: int = getattr(processor.tokenizer, "image_token_id", None) or getattr(
            processor, "image_token_id", -1
        )
        # Where this is set, each token stands for a square of pixels, and `size` counts pixels and not an edge.
        token_edge = own.merge_size * own.patch_size if getattr(own, "merge_size", None) else 0
        self.max_pixels = most = max_pixels or _from_environment("MAX", token_edge)
        least = _from_environment("MIN", token_edge)
        size = {name: value for name, value in dict(getattr(own, "size", None) or {}).items() if value}
        self.size: dict[str, int] = {}  # in place of the processor's own
        if (most or least) and token_edge and "shortest_edge" in size:
            most = most or size["longest_edge"]
            self.size = {"shortest_edge": min(least or size["shortest_edge"], most), "longest_edge": most}
        elif least:
            raise UserError("MIN_PIXELS does not suit this model, whose processor has no such bound. Unset it.")
        elif most and size.keys() == {"longest_edge"}:  # or it would enlarge them again
            self.size = {"longest_edge": min(size["longest_edge"], math.isqrt(most))}
        elif most:
            get_logger().warning("This processor has sizes of its own, so a limit on pixels may save no tokens.")
        self._live: WeakValueDictionary[int, Pictures] = WeakValueDictionary()

    def with_parts(self, messages: Messages, has_images: bool) -> Messages:
        """Each content as the list of parts that a processor's template takes."""

        def parts(text: str) -> list[dict[str, str]]:
            if not (has_images and IMAGE_TAG in text):
                return [{"type": "text", "text": text}]
            pieces = filter(None, re.split(f"({IMAGE_TAG})", text))
            return [{"type": "image"} if piece == IMAGE_TAG else {"type": "text", "text": piece} for piece in pieces]

        return [message | {"content": parts(message["content"])} for message in messages]

    def encode(self, text: str, images: Sequence[Any], **options: Any) -> Example:
        files = tuple(map(_file_bytes, images))
        inputs = self._process(text, files, options)
        ids = inputs["input_ids"][0].tolist()
        by_token = {name: own[0] for name, own in inputs.items() if name.endswith("token_type_ids")}
        digest = hashlib.blake2b(repr(options).encode(), digest_size=KEY_BYTES)
        for file in files:
            digest.update(file)
        pictures = Pictures(
            int.from_bytes(digest.digest()),
            files,
            self.token_id,
            ids.count(self.token_id),
            {name: {i: t for i, t in zip(ids, own.tolist(), strict=True) if t} for name, own in by_token.items()},
            {name: own for name, own in _for_tower(inputs).items() if own.ndim <= 2 and not own.is_floating_point()},
            partial(self._read, **options),
        )
        return Example(ids, self._live.setdefault(pictures.key, pictures), inputs)

    def adopt(self, pictures: Pictures) -> Pictures:
        """One that another process made. Equal images are one object, so that they share the tower's features."""
        pictures.read = self._read
        return self._live.setdefault(pictures.key, pictures)

    def restore(self, files: Sequence[bytes]) -> Pictures:
        return self.encode(self.prompt_for(len(files)), [{"bytes": file, "path": None} for file in files]).pictures

    def prompt_for(self, count: int) -> str:
        messages = self.with_parts([{"role": "user", "content": IMAGE_TAG * count + "?"}], has_images=True)
        return self.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)

    def examples(self) -> list[Example]:
        """Two small images of different shapes, for the start-up checks. Cutting them into tiles would only be slow."""
        from PIL import Image

        options = {name: False for name in ["do_image_splitting"] if hasattr(self.processor.image_processor, name)}
        pixels = (np.random.default_rng(0).integers(256, size=(64, width, 3), dtype=np.uint8) for width in (64, 128))
        return [self.encode(self.prompt_for(1), [Image.fromarray(one)], **options) for one in pixels]

    def _read(self, files: tuple[bytes, ...], **options: Any) -> dict[str, Tensor]:
        return _for_tower(self._process(self.prompt_for(len(files)), files, options))

    def _process(self, text: str, files: tuple[bytes, ...], options: dict[str, Any]) -> Any:
        images = [open_image(file, self.max_pixels) for file in files]
        options = {"add_special_tokens": False, "return_tensors": "pt"} | options
        try:
            return self.processor(text=[text], images=[images], **options, **({"size": self.size} if self.size else {}))
        except (ValueError, IndexError, StopIteration) as error:
            raise UserError(f"the processor refused its images, or they do not fit its text: {error}") from error


def _for_tower(inputs: Any) -> dict[str, Tensor]:
    return {name: own for name, own in inputs.items() if name != "attention_mask" and not name.endswith("_ids")}


def _from_environment(bound: str, token_edge: int) -> int | None:
    for name, pixels in {f"{bound}_PIXELS": 1, f"IMAGE_{bound}_TOKEN_NUM": token_edge**2}.items():
        if value := os.environ.get(name, "").strip():
            if not value.isdecimal() or not int(value):
                raise UserError(f"{name} must be a whole number of at least 1, but is {value!r}.")
            if not pixels:
                raise UserError(f"{name} does not suit this model, whose tokens have no fixed area. Give pixels.")
            return int(value) * pixels
    return None


def _file_bytes(image: Any) -> bytes:
    if not isinstance(image, dict):
        from PIL import ImageOps

        ImageOps.exif_transpose(image).convert("RGBA").save(file := io.BytesIO(), "png", compress_level=1)
        return file.getvalue()
    try:
        is_url = (image["path"] or "").startswith(("http://", "https://"))
        return image["bytes"] or (download_image(image["path"]) if is_url else Path(image["path"]).read_bytes())
    except OSError as error:
        raise UserError(f"the image {image['path']} cannot be read: {error}") from error
