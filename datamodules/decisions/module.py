"""The typed-decisions DataModule."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack

from datamodules.core.errors import DataError, flag, one_of
from datamodules.core.lightning.arguments import CommonArguments
from datamodules.core.lightning.module import DataModule
from datamodules.core.sides import SPLITS
from datamodules.core.source import Batch
from datamodules.core.storage.paths import Input, PathArgument, absolute
from datamodules.decisions.encoder import Encoder, check_lengths
from datamodules.decisions.questions import MAX_OPTIONS
from datamodules.decisions.records import Options, RecordParser
from datamodules.decisions.source import DecisionsSource, Settings
from datamodules.decisions.tables.files import SUFFIXES, find_tables, table_of
from datamodules.decisions.tables.memory import InMemory, is_data

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    PathOrData = PathArgument | Iterable[Any]
else:
    PathOrData = PathArgument  # the command line reads the annotation, and can only give paths


class DecisionsDataModule(DataModule[DecisionsSource]):
    """Questions about a state, with options, from a table of any common format. Tokenized once, split by state."""

    suffixes = SUFFIXES

    def __init__(
        self,
        path: PathOrData,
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
        columns: Mapping[str, str | None] | None = None,
        question: str | None = None,
        options: Options | None = None,
        max_options: int = MAX_OPTIONS,
        keep: Sequence[str] | str | None = "id",
        null_criteria: Literal["padding", "option"] | None = None,
        batch_size: int = 32,
        **common: Unpack[CommonArguments],
    ) -> None:
        """Takes the arguments of `DataModule` too.

        Args:
            path: JSONL, JSON, CSV, TSV or Parquet files, or folders of them. In Python also a list of dicts, a
                DataFrame or a Hugging Face `Dataset`. Each may be a given split.
            tokenizer: A hub name, a folder or a Hugging Face tokenizer.
            max_length: Tokens in a row. If unset, the model's limit, at most 8192.
            head_length: The budget for the question and the options.
            strict: Whether to refuse a row rather than cut it.
            bucket_by_length: Whether training batches hold rows of similar length.
            shuffle_options: Whether training reorders the options of choice rows each epoch.
            rendering: How the criteria of multi-question records become options.
            group_by: A field whose value is the group, in place of the state.
            require_teacher: Whether training rows must have teacher logits.
            columns: The table's name for each of our fields, as in `{"state": "text", "target": "intent"}`.
                None in place of a name leaves that field unread.
            question: The question of every row that has none.
            options: The options of every row that has none: their texts, or a dict from each key to its text.
            max_options: The most options that a question may have.
            keep: The fields to carry into predictions.
            null_criteria: Whether a criterion that is null is the padding of a table export, or an option with no
                description. If unset, a file that could mean either is refused.
            batch_size: Rows per process.
        """
        self._in_memory, paths = _data_and_paths(path)
        if self._in_memory:
            self.unsaved = (*self.unsaved, "path")
        super().__init__(paths, batch_size=batch_size, **common)
        check_lengths(max_length, head_length)
        if not isinstance(group_by, str | None):
            raise ValueError(f"group_by must be the name of a field, not {group_by!r}.")
        if isinstance(tokenizer, str | Path) and Path(tokenizer).expanduser().is_dir():
            tokenizer = self.hparams["tokenizer"] = absolute(tokenizer)
        self.tokenizer, self.max_length, self.head_length = tokenizer, max_length, head_length
        self.strict = flag("strict", strict)
        self.parser = RecordParser(rendering, columns, question, options, max_options, keep, null_criteria)
        self.hparams.update(self.parser.settings)
        self.settings = Settings(
            None if group_by in ("state", self.parser.column("state")) else group_by,
            flag("require_teacher", require_teacher),
            flag("bucket_by_length", bucket_by_length),
            flag("shuffle_options", shuffle_options),
        )

    @property
    def encoder(self) -> Encoder:
        """The encoder that made these rows, for serving."""
        return self.source.encoder

    def locations(self, index: Iterable[Any]) -> list[tuple[str, int]]:
        """The file and the line of each row. In a format without lines it is the record's number, from 1."""
        return [self.source.location(int(row)) for row in index]

    def answers(self, index: Iterable[Any], probabilities: Any) -> list[dict[str, Any]]:
        """Says what a model's output means: each row's kept fields, question, answer and probabilities by option.

        Args:
            index: The `index` of a batch of val, test or predict.
            probabilities: The model's probabilities for that batch, of shape (rows, options).
        """
        rows = [int(row) for row in index]
        slots = probabilities.tolist() if hasattr(probabilities, "tolist") else probabilities
        return [
            {"index": row, "file": file, "line": line} | self.source.rows.answer(row, values)
            for row, (file, line), values in zip(rows, self.locations(rows), slots, strict=True)
        ]

    def find(self, path: Path) -> list[Path]:
        return find_tables(path, self.parser.column("state") or "state")

    def inputs(self) -> list[Input]:
        inputs = [*self._in_memory, *super().inputs()]
        return sorted(inputs, key=lambda item: SPLITS.index(item.split or "train"))

    def open(self, inputs: list[Input]) -> DecisionsSource:
        encoder = Encoder(self.tokenizer, self.max_length, self.head_length, self.strict, **self.parser.settings)
        group_by = self.settings.group_by
        tables = [
            InMemory(item.path, self.parser, group_by, self._in_memory[item])
            if item in self._in_memory
            else table_of(item.path, self.parser, group_by)
            for item in inputs
        ]
        source = DecisionsSource(tables, [item.split for item in inputs], encoder, self.settings, self.cache)
        source.checks.run(self._predicting)
        return source

    def setup(self, stage: str | None = None) -> None:
        super().setup(stage)
        checks = self.source.checks
        if stage != "predict":
            checks.before_training()
        if stage == "fit" and len(rows := self.indices("train")) and not self.source.supervised(rows).any():
            raise DataError(
                f'{checks.where(rows[0])}: has no "target", answer or teacher, and nor has any training row. '
                "If a column holds the targets, name it, as in columns={'target': 'label'}."
            )

    def draw(self, figure: "Figure", batch: Batch) -> None:
        from datamodules.decisions.plot import draw

        draw(figure, batch, self.encoder)


def _data_and_paths(path: Any) -> tuple[dict[Input, Any], Any]:
    """Divides the `path` argument into data in Python, under a name for messages, and paths if there are any."""
    if is_data(path):
        return {Input(Path(f"<{type(path).__name__}>")): path}, None
    if not isinstance(path, Mapping) or not any(map(is_data, path.values())):
        if path is None:
            raise ValueError("path must be a file, folder or glob, a list of them, or a table, not None.")
        return {}, path
    given = dict(path)
    if "validation" in given and "val" not in given:  # as a DatasetDict calls it
        given["val"] = given.pop("validation")
    data = {
        Input(Path(f"<{split} {type(value).__name__}>"), one_of("a key of path", split, SPLITS)): value
        for split, value in given.items()
        if is_data(value)
    }
    return data, {split: value for split, value in given.items() if value is not None and not is_data(value)} or None
