"""A summary of a split source, as data and as text."""

from typing import Any

from datamodules.core.errors import printable
from datamodules.core.sides import SIDES, SPLITS
from datamodules.core.source import Source
from datamodules.core.splitting.fresh import shared_groups
from datamodules.core.splitting.split import Split


def summarise(split: Split, source: Source) -> dict[str, Any]:
    """Rows and groups per split, the leak check, the fingerprint and the source's own facts, as plain values."""
    has_predict = any(item.split == "predict" for item in split.index.inputs)
    rows = {name: split.rows(name) for name in (SPLITS if has_predict else SIDES)}
    shared = shared_groups(split.index, split.selected_sides)
    return {
        "grouped_by": split.group_name,
        "splits": {name: {"rows": len(rows[name]), "groups": len(split.groups(name))} for name in rows},
        "shared_groups": {f"{SIDES[a]}/{SIDES[b]}": int(both.sum()) for (a, b), both in shared.items()},
        "fingerprint": split.fingerprint(),
        "facts": source.describe(rows),
    }


def as_text(summary: dict[str, Any]) -> str:
    """Plain text, so that nothing in a user's names is taken for markup."""
    table = [f"{'split':8}{'rows':>14}{'groups':>12}"]
    table += [f"{split:8}{size['rows']:>14,}{size['groups']:>12,}" for split, size in summary["splits"].items()]
    leaks = {pair: count for pair, count in summary["shared_groups"].items() if count}
    facts = {
        "grouped by": summary["grouped_by"],
        "leak check": f"LEAKS, kept by on_overlap: {_words(leaks)}" if leaks else "passed, no group is in two splits",
        "fingerprint": summary["fingerprint"],
        **summary["facts"],
    }
    width = max(map(len, facts)) + 2
    lines = [*table, "", *(f"{key.replace('_', ' '):{width}}{_words(value)}" for key, value in facts.items())]
    for name, member in summary.get("members", {}).items():
        lines += ["", f"member {name}", *(f"  {line}".rstrip() for line in as_text(member).split("\n"))]
    return "\n".join(map(printable, lines))


def _words(value: Any, nested: bool = False) -> str:
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else (("", item) for item in value)
        text = ", ".join(f"{key}{': ' * (key != '')}{_words(item, True)}" for key, item in items) or "none"
        return f"({text})" if nested else text
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{round(value, 3):,}".removesuffix(".0")
    return printable(value)
