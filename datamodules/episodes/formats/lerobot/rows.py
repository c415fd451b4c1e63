"""The columns of one of a LeRobot dataset's Parquet files, as arrays."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from datamodules.core.errors import DataError
from datamodules.episodes.episode import Column, Text, as_column
from datamodules.episodes.formats.lerobot.metadata import Record

_LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType


def _plain(kind: pa.DataType) -> pa.DataType:
    """The type under an extension type or a dictionary."""
    if isinstance(kind, pa.BaseExtensionType):
        return kind.storage_type
    return kind.value_type if isinstance(kind, pa.DictionaryType) else kind


def _is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def can_batch(kind: pa.DataType) -> bool:
    """Whether a column is text, or numbers in lists of any depth."""
    if _is_text(kind := _plain(kind)):
        return True
    while isinstance(kind, _LISTS):
        kind = _plain(kind.value_type)
    return pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)


class Rows:
    """An open Parquet file. Each column is read when it is first asked for, so pictures are never read here."""

    def __init__(self, file: str, content: pq.ParquetFile, features: dict[str, Record]) -> None:
        self.file, self._content, self._features = file, content, features
        self.count: int = content.metadata.num_rows
        schema = content.schema_arrow
        self.types: dict[str, pa.DataType] = dict(zip(schema.names, schema.types, strict=True))
        self._columns: dict[str, Column] = {}

    def column(self, key: str) -> Column:
        if key not in self._columns:
            if key not in self.types or not can_batch(self.types[key]):
                raise DataError(f"{self.file}: has no column {key} of numbers.")
            values = self._content.read([key], use_threads=False).column(key).combine_chunks()
            self._columns[key] = self._text(values) if _is_text(_plain(values.type)) else self._numbers(key, values)
        return self._columns[key]

    def scalars(self, key: str, part: slice) -> np.ndarray:
        """Some rows of a column of one finite number a row."""
        values = self.column(key)
        if isinstance(values, Text) or values.size != self.count or not np.isfinite(values[part]).all():
            raise DataError(f"{self.file}: {key} must hold one finite number in each row.")
        return values[part].reshape(-1)

    def indices(self, key: str, part: slice) -> np.ndarray:
        """Some rows of a column of one whole number a row. Some writers store those as floats."""
        if (values := self.scalars(key, part)).dtype.kind == "f" and (values % 1).any():
            raise DataError(f"{self.file}: {key} must hold whole numbers, not {values[values % 1 != 0][0]}.")
        return values.astype(np.int64, copy=False)

    @staticmethod
    def _text(values: pa.Array) -> Text:
        encoded = values.cast(pa.large_string()).fill_null("").dictionary_encode()
        return Text(encoded.indices.to_numpy(), encoded.dictionary.to_pylist())

    def _numbers(self, key: str, values: pa.Array) -> np.ndarray:
        shape = [len(values)]
        while True:
            if values.type != _plain(values.type):
                values = values.storage if isinstance(values, pa.ExtensionArray) else values.dictionary_decode()
            if values.null_count and not pa.types.is_floating(values.type):
                raise DataError(f"{self.file}: {key} has empty cells. Fill them, or leave it out with keys=.")
            if not isinstance(values.type, _LISTS):
                break
            lengths = pc.list_value_length(values).to_numpy()
            if (lengths != lengths[:1]).any():
                raise DataError(f"{self.file}: the rows of {key} differ in length. Leave it out with keys=.")
            shape.append(int(lengths.max(initial=0)))
            values = values.flatten()
        array = values.to_numpy(zero_copy_only=False).reshape(shape)
        feature = self._features.get(key, {})
        if feature.get("shape") in ([1], []) and shape[1:] == [1]:
            array = array[:, 0]
        declared = str(feature.get("dtype"))
        if declared.startswith("float"):
            array = array.astype(np.float64, copy=False) if array.dtype.kind != "f" else array
        elif "int" in declared and array.dtype.kind == "f" and np.isfinite(array).all() and not (array % 1).any():
            array = array.astype(np.int64)
        return as_column(array)
