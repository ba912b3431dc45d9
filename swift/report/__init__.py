"""One self-contained HTML page about one run or several."""

from swift.utils.lazy import lazy_exports

__all__, __getattr__, __dir__ = lazy_exports(__name__, {"page": ["write_report"], "runs": ["find_run"]})
