"""Attribute forwarding for wrapper classes."""

from contextlib import suppress
from typing import Any


def patch_getattr(cls: Any, name: str) -> None:
    """Makes instances of `cls` look up the attributes that they lack on their member `name`."""
    own_getattr = getattr(cls, "__getattr__", None)  # nn.Module finds its submodules this way
    members = getattr(own_getattr, "forwards_to", ())
    if name in members:
        return

    def forward(self: Any, attribute: str) -> Any:
        if own_getattr is not None:
            with suppress(AttributeError):
                return own_getattr(self, attribute)
        if attribute in (*members, name):  # a member that is not set yet, as during __init__ or a copy
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {attribute!r}")
        return getattr(getattr(self, name), attribute)

    vars(forward)["forwards_to"] = (*members, name)
    cls.__getattr__ = forward
