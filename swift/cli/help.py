"""The flags as `--help` and as the reference page. `python -m swift.cli.help > docs/flags.md` writes the page."""

import textwrap
from dataclasses import Field

from swift import arguments
from swift.utils.flags import describe, flag_groups

COMMANDS: dict[str, type] = {
    "rlhf": arguments.RLHFArguments,
    "sft": arguments.SftArguments,
    "infer": arguments.InferArguments,
    "export": arguments.ExportArguments,
    "report": arguments.ReportArguments,
    "rollout": arguments.RolloutArguments,
    "deploy": arguments.RolloutArguments,
}
PAGE_HEAD = """\
# Flags

Generated from the declarations in `swift/arguments`. [Running](running.md) explains how values are written.
"""


def terminal_help(cls: type) -> str:
    lines = []
    for title, items in flag_groups(cls):
        lines.append(f"\n{title}:")
        for item in items:
            default, text = describe(item)
            lines.append(f"  --{item.name}" + (f" (default: {default})" if default else ""))
            lines.append(textwrap.indent(textwrap.fill(text, 94, break_on_hyphens=False), " " * 6))
    return "\n".join(lines)


def reference_page() -> str:
    lines, shown = [PAGE_HEAD.rstrip()], set[Field]()
    for command, cls in COMMANDS.items():
        groups = list(flag_groups(cls))
        lines.append(f"\n## swift {command}")
        if shared := [title for title, items in groups if items[0] in shown]:
            lines.append(f"\nAs above: {'; '.join(f'*{title}*' for title in shared)}.")
        for title, items in [group for group in groups if group[1][0] not in shown]:
            shown.add(items[0])
            lines.append(f"\n### {title}\n\n| Flag | Default | Meaning |\n|---|---|---|")
            lines += ["| `--{}` | {} | {} |".format(item.name, *describe(item)) for item in items]
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference_page())
