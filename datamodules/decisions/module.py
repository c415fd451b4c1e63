"""The typed-decisions DataModule."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack

from datamodules.core.errors import DataError, flag, one_of
from datamodules.core.lightning.arguments import CommonArguments
from datamodules.core.lightning.module import DataModule
from datamodules.core.source import Batch
from datamodules.core.storage.paths import Input, PathArgument, absolute
from datamodules.decisions.encoder import Encoder, check_lengths
from datamodules.decisions.source import DecisionsSource, Options

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class DecisionsDataModule(DataModule[DecisionsSource]):
    """Questions about a state, with options, from JSONL. Tokenized once, and split by state."""

    suffixes = (".jsonl", ".ndjson")

    def __init__(
        self,
        path: PathArgument,
        tokenizer: Any,
        max_length: int | None = None,
        head_length: int = 256,
        strict: bool = False,
        bucket_by_length: bool = True,
        shuffle_options: bool = False,
        rendering: Literal["julia", "laya"] = "julia",
        group_by: str | None = None,
        require_teacher: bool = False,
        *,
        batch_size: int = 32,
        **common: Unpack[CommonArguments],
    ) -> None:
        """Takes the arguments of `DataModule` too.

        Args:
            path: JSONL files, or folders of them.
            tokenizer: A hub name, a folder or a Hugging Face tokenizer.
            max_length: Tokens in a row. If unset, the model's limit, at most 8192.
            head_length: The budget for the question and the options.
            strict: Whether to refuse a row rather than cut it.
            bucket_by_length: Whether training batches hold rows of similar length.
            shuffle_options: Whether training reorders the options of choice rows each epoch.
            rendering: How the criteria of multi-question records become options.
            group_by: A field whose value is the group, in place of the state.
            require_teacher: Whether training rows must have teacher logits.
            batch_size: Rows per process.
        """
        super().__init__(path, batch_size=batch_size, **common)
        check_lengths(max_length, head_length)
        if not isinstance(group_by, str | None):
            raise ValueError(f"group_by must be the name of a field, not {group_by!r}.")
        if isinstance(tokenizer, str | Path) and Path(tokenizer).expanduser().is_dir():
            tokenizer = self.hparams["tokenizer"] = absolute(tokenizer)
        self.tokenizer, self.max_length, self.head_length = tokenizer, max_length, head_length
        self.strict = flag("strict", strict)
        self.options = Options(
            one_of("rendering", rendering, ("julia", "laya")),
            None if group_by == "state" else group_by,
            flag("require_teacher", require_teacher),
            flag("bucket_by_length", bucket_by_length),
            flag("shuffle_options", shuffle_options),
        )

    @property
    def encoder(self) -> Encoder:
        """The encoder that made these rows, for serving."""
        return self.source.encoder

    def locations(self, index: Iterable[Any]) -> list[tuple[str, int]]:
        """The file and the line of each row."""
        return [self.source.location(int(row)) for row in index]

    def open(self, inputs: list[Input]) -> DecisionsSource:
        encoder = Encoder(self.tokenizer, self.max_length, self.head_length, self.strict)
        return DecisionsSource(inputs, encoder, self.options, self.cache)

    def setup(self, stage: str | None = None) -> None:
        super().setup(stage)
        if stage == "fit" and len(rows := self.indices("train")) and not self.source.supervised(rows).any():
            file, line = self.source.location(rows[0])
            raise DataError(f'{file}: line {line}: has no "target", answer or teacher, and nor has any training row.')

    def draw(self, figure: "Figure", batch: Batch) -> None:
        from datamodules.decisions.plot import draw

        draw(figure, batch, self.encoder)
