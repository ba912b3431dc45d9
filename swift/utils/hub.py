"""What a model's or a dataset's name refers to."""

import os

from swift.utils.errors import UserError

HUGGING_FACE, MODELSCOPE = "hf::", "ms::"
NOT_FOUND_ADVICE = "Ids mean Hugging Face; for ModelScope, write ms::ID or give --use_hf false."


def split_hub(name: str, use_hf: bool | None = None) -> tuple[str, str]:
    """The prefix of the hub that a name is on, and the name without it. The name's own beats `use_hf` and USE_HF."""
    if name.startswith((HUGGING_FACE, MODELSCOPE)):
        return name[:4], name[4:]
    if use_hf is None:
        use_hf = os.environ.get("USE_HF", "1").lower() not in ("0", "false", "no")
    return HUGGING_FACE if use_hf else MODELSCOPE, name


def loadable_name(name: str, repo_type: str, revision: str | None = None) -> str:
    """A local path or a Hugging Face id. What is on ModelScope is downloaded first."""
    hub, bare = split_hub(name)
    if os.path.exists(path := os.path.expanduser(bare)):
        return path
    if hub == HUGGING_FACE:
        return bare
    try:
        from modelscope import snapshot_download
    except ImportError as error:
        raise UserError(f"{bare} is to come from ModelScope. Install swift-rlhf[modelscope].") from error
    try:
        return snapshot_download(bare, revision, repo_type=repo_type)
    except Exception as error:  # its own errors and its HTTP client's have no common base
        raise UserError(f"Cannot download the {repo_type} {bare} from ModelScope: {error}") from error
