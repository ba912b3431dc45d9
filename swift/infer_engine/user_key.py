"""The API key that one user's loopback servers and trainers share when SWIFT_API_KEY is unset."""

import ipaddress
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from swift.arguments.engine_flags import API_KEY_VARIABLE
from swift.utils.errors import UserError


def get_key_path() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "swift-rlhf", "api_key").expanduser()


def read_user_key() -> str:
    """Return the key, or "" if no server has created it yet."""
    path = get_key_path()
    try:
        status, key = path.stat(), path.read_bytes().strip()
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise UserError(f"Cannot read the key file {path}: {error.strerror}. Set {API_KEY_VARIABLE}.") from error
    if status.st_uid != os.getuid() or status.st_mode & 0o077 or not (key and key.isascii()):
        raise UserError(
            f"The key file {path} must hold a key, belong to you and have mode 600. Delete it and restart the server, "
            f"or set {API_KEY_VARIABLE} on both sides."
        )
    return key.decode()


def ensure_user_key() -> str:
    """Return the key, creating its file on first use."""
    if key := read_user_key():
        return key
    path = get_key_path()
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as file:  # created with mode 600
            file.write(secrets.token_hex(32).encode())
            with suppress(FileExistsError):  # a link is atomic, so servers that start together agree on one key
                os.link(file.name, path)
    except OSError as error:
        raise UserError(
            f"Cannot create the key file {path}: {error.strerror}. Set {API_KEY_VARIABLE} on both sides."
        ) from error
    if not (key := read_user_key()):
        raise UserError(f"The key file {path} is a broken symbolic link. Delete it.")
    return key


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
