"""A summary of a split source, as data and as text."""

from typing import Any

from datamodules.core.sides import SIDES
from datamodules.core.splitting.assignment import Assignment


def summarise(assignment: Assignment) -> dict[str, Any]:
    has_predict = any(item.split == "predict" for item in assignment.inputs)
    rows = {split: assignment.rows(split) for split in (*SIDES, *["predict"] * has_predict)}
    return {
        "grouped_by": assignment.source.group_name,
        "splits": {split: {"rows": len(rows[split]), "groups": len(assignment.groups(split))} for split in rows},
        "shared_groups": {f"{SIDES[a]}/{SIDES[b]}": int(both.sum()) for (a, b), both in assignment.overlaps().items()},
        "fingerprint": assignment.fingerprint(),
        "facts": assignment.source.describe(rows),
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
    return "\n".join([*table, "", *(f"{key.replace('_', ' '):{width}}{_words(value)}" for key, value in facts.items())])


def _words(value: Any, nested: bool = False) -> str:
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else (("", item) for item in value)
        text = ", ".join(f"{key}{': ' * (key != '')}{_words(item, True)}" for key, item in items) or "none"
        return f"({text})" if nested else text
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{round(value, 3):,}".removesuffix(".0")
    return str(value) if str(value).isprintable() else ascii(value)
