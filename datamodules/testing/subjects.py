"""Lets one contract test every kind of DataModule: a mix, and one whose batches do not say which rows they hold."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, TypeVar

import torch

from datamodules.core.context import Context
from datamodules.core.lightning.module import DataModule
from datamodules.core.source import Batch, Hook

Make = Callable[..., Any]
Test = TypeVar("Test", bound=Callable[..., None])


def members_of(module: Any) -> dict[str, DataModule[Any]]:
    """The members of a mix by name, or a plain DataModule under an empty name."""
    return {"": module} if isinstance(module, DataModule) else module.members


def gives_plain_batches(module: DataModule[Any]) -> bool:
    """Whether batches are just what the user's collator returned, as with `as_dict=False`."""
    return not getattr(module, "as_dict", True)


@dataclass
class _Numbered:
    """A hook that puts a collator's batch into a dict beside its row numbers, between two other hooks."""

    before: Hook | None
    after: Hook | None

    def __call__(self, batch: Any, context: Context) -> Batch:
        collated = batch if self.before is None else self.before(batch, context)
        numbered = {"index": torch.tensor(context.rows, device=context.device), "collated": collated}
        return numbered if self.after is None else self.after(numbered, context)


def with_row_numbers(make: Make, **arguments: Any) -> Any:
    """What `make` returns, with an `index` in every batch."""
    module = make(**arguments)
    for member in members_of(module).values():
        if gives_plain_batches(member):
            hooks = (None, member.transform) if "transform" in arguments else (member.transform, None)
            member.transform = _Numbered(*hooks)
    return module


def on_the_whole(test: Test) -> Test:
    """Marks a clause that is about the DataModule as a whole, even if that is a mix."""

    @wraps(test)
    def run(self: Any, make: Make, *more: Any, **fixtures: Any) -> None:
        test(self, partial(with_row_numbers, make), *more, **fixtures)

    return run  # type: ignore[return-value]


def on_each_member(test: Test) -> Test:
    """Marks a clause that is about one source, and so holds for each member of a mix."""

    def member(make: Make, name: str, **arguments: Any) -> DataModule[Any]:
        return members_of(with_row_numbers(make, **arguments))[name]

    @wraps(test)
    def run(self: Any, make: Make, *more: Any, **fixtures: Any) -> None:
        for name in members_of(make()):
            test(self, partial(member, make, name), *more, **fixtures)

    return run  # type: ignore[return-value]
