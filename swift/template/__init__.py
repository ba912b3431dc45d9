"""Messages to token ids."""

from swift.rl_core.requests import Messages
from swift.template.template import Template, get_template

__all__ = ["Messages", "Template", "get_template"]
