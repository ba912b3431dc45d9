"""YAML and JSON files of flags."""

import json
from collections.abc import Sequence
from contextlib import suppress
from io import StringIO
from pathlib import Path
from typing import Any

from swift.utils.errors import UserError, read_text
from swift.utils.redaction import redact_flags, redact_value

CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
# Any other variable may hold a secret, whatever its name.
_PUBLIC_VARIABLES = (
    *("NPROC_PER_NODE", "NNODES", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "TOKENIZERS_PARALLELISM"),
    *("USE_HF", "MAX_PIXELS", "IMAGE_MAX_TOKEN_NUM"),
)


def config_path(words: Sequence[str]) -> Path | None:
    """The config file that a command line starts with, if it does."""
    is_config = words and not words[0].startswith("-") and words[0].lower().endswith(CONFIG_SUFFIXES)
    return Path(words[0]) if is_config else None


def read_config(path: Path) -> dict[str, Any]:
    """The flags in a file, by name."""
    import yaml

    text = read_text(path)
    try:
        if path.suffix.lower() == ".json":
            typed = as_written = json.loads(text)
        else:
            # Given a stream, a syntax error does not quote the line, which may hold a secret.
            typed, as_written = yaml.safe_load(StringIO(text)), yaml.load(text, yaml.BaseLoader)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise UserError(f"Cannot parse {path}: {error}") from error
    if not isinstance(typed, dict):
        raise UserError(f"{path} must map flag names to values, as in `learning_rate: 1e-5`.")
    # YAML would turn `no` into False and `007` into 7. Values stay text, so that each flag's own type decides.
    return {
        str(name): value if value is None or isinstance(value, dict) else as_written.get(name, value)
        for name, value in typed.items()
    }


def redact_config(path: Path) -> str:
    """The file's text without its secrets. A variable in ENV becomes null, which leaves it to the environment."""
    import yaml

    flags = read_config(path)
    redacted = redact_flags({name: _parse_inline_json(value) for name, value in flags.items()})
    if variables := flags.get("ENV"):
        redacted["ENV"] = {name: value if name in _PUBLIC_VARIABLES else None for name, value in variables.items()}
    elif redacted == flags:
        return read_text(path)
    if path.suffix.lower() == ".json":
        return json.dumps(redacted, indent=2, ensure_ascii=False)
    return yaml.safe_dump(redacted, sort_keys=False, allow_unicode=True)


def _parse_inline_json(value: Any) -> Any:
    """Only if it holds a secret: other text may merely look like JSON."""
    with suppress(TypeError, ValueError):
        if isinstance(parsed := json.loads(value), dict) and redact_value(parsed) != parsed:
            return parsed
    return value
