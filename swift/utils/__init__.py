"""Small tools with no knowledge of training."""

from swift.utils.lazy import lazy_exports

__all__, __getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "errors": ["UserError"],
        "logger": ["get_logger"],
        "parsing": ["parse_args", "parse_args_from_dict"],
        "tensors": ["to_device"],
        "wrapping": ["patch_getattr"],
    },
)
