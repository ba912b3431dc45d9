"""Removing credentials from whatever is printed, or saved with a run."""

import re
from collections.abc import Mapping
from typing import Any

REDACTED = "***"
_SECRET_NAME = r"(?:token|secret|passw(?:or)?d|passphrase|credentials?|authorization|cookie|signature|[_-]key|apikey)"
_SECRET_KEY = re.compile(rf"{_SECRET_NAME}$|^(?:key|auth)$", re.IGNORECASE)
# In each, group 1 is what precedes the secret.
_SECRET_PATTERNS = [
    re.compile(r'(://)(?:[^\s/"]+|[^\s/:"]*:(?!\d+/)[^\s@"]+)(?=@)'),  # a URL's userinfo
    re.compile(rf"""([?&](?:[\w-]*{_SECRET_NAME}|key|auth|sig)=)[^\s&#"']+""", re.IGNORECASE),  # its query
    re.compile(r"""((?:hf[_-]token|access[_-]token|api[_-]?key|password|secret)["']: *["'])[^"']+""", re.IGNORECASE),
]


def redact_text(text: str) -> str:
    for pattern in _SECRET_PATTERNS:
        text = pattern.sub(rf"\g<1>{REDACTED}", text)
    return text


def redact_value(value: Any, key: str = "") -> Any:
    """A JSON value, without the credentials in its URLs and the strings under keys such as hf_token."""
    if isinstance(value, Mapping):
        return {name: redact_value(item, str(name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_value(item, key) for item in value]
    if isinstance(value, str):
        return REDACTED if _SECRET_KEY.search(key) else redact_text(value)
    return value


def redact_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    # These are read back from args.json, and may have keys that only look secret, such as image_token.
    verbatim = ("system", "response_prefix", "config_overrides", "columns", "teacher_tag_key")
    return {name: value if name in verbatim else redact_value(value, name) for name, value in flags.items()}
