"""What `load_dataset(as_format1=True)` needs to yield the rows that a run of checkpoint format 1 trained on.

Under `as_format1`:
- the validation split is by row, not by prompt;
- a directory has only the files that the datasets library selects, and parses unless they have FORMAT1_SUFFIXES;
- a TSV's quotes are always quoting;
- a dotted name in `columns` is not a nested field;
- a `context` column is not appended, and no message is a prefill;
- a role outside FORMAT1_ROLES is malformed, and the share of malformed rows has no limit;
- a preference pair's prompts may differ, and `left` truncation removes a prompt's first tokens.
"""

from swift.utils.errors import UserError

FORMAT1_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".txt")
FORMAT1_ROLES = (
    *("system", "user", "human", "assistant", "gpt", "bot"),
    *("tool_call", "function_call", "tool", "tool_response", "observation"),
)
FORMAT1_ADVICE = "To resume a run that began under checkpoint format 1, call load_dataset with as_format1=True."


def add_format1_note(error: UserError) -> UserError:
    """For input that format 1 accepted. Only a traceback shows the note; the command sets `as_format1` itself."""
    error.add_note(FORMAT1_ADVICE)
    return error
