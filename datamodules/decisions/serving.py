"""From records in Python to answers, with no DataModule and no cache."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from datamodules.core.errors import whole
from datamodules.core.source import Batch
from datamodules.decisions.build import Builder
from datamodules.decisions.encoder import Encoder
from datamodules.decisions.rows import EncodedRows
from datamodules.decisions.tables.memory import InMemory, is_data

Answer = dict[str, Any]


def answer_records(
    encoder: Encoder, records: Any, probabilities: Callable[[Batch], torch.Tensor], batch_size: int = 32
) -> Any:
    """Answers one record or many, through the code that makes training batches.

    Args:
        encoder: The encoder that the model was trained with.
        records: A record, or just its state if the encoder has `question` and `options`. Or many: any iterable
            of those, a DataFrame or a Hugging Face `Dataset`.
        probabilities: The model: from a batch on the CPU to probabilities of shape (rows, options).
        batch_size: Rows in a call of the model.

    Returns:
        For a flat record, its answer. For a record with `questions`, a dict of answers by name. For many records,
        a list of those.
    """
    whole("batch_size", batch_size, 1)
    if isinstance(records, str | Mapping) or not isinstance(records, Iterable):
        return answer_records(encoder, [records], probabilities, batch_size)[0]
    if isinstance(records, list | tuple) or not is_data(records):
        records = [{"state": record} if isinstance(record, str) else record for record in records]
    if not len(records):
        return []
    table = InMemory(Path("<records>"), encoder.parser, data=records)
    rows = EncodedRows(Builder([table], encoder, threads=0).in_memory(), encoder.max_length)
    answers: dict[int, Answer] = {}
    by_length = np.argsort(rows.arrays["length"], kind="stable")
    for chosen in np.split(by_length, range(batch_size, len(rows), batch_size)):
        (batch,) = rows.batches(chosen, [len(chosen)])
        for row, slots in zip(chosen.tolist(), probabilities(batch).tolist(), strict=True):
            answers[row] = rows.answer(row, slots)
    results: list[Any] = [{} for _ in range(len(records))]
    for row, (number, flat) in enumerate(zip(rows.arrays["line"].tolist(), rows.arrays["flat"], strict=True)):
        results[number - 1] |= answers[row] if flat else {answers[row]["question"]: answers[row]}
    return results
