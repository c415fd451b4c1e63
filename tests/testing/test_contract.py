"""The contract passes on a sound source, and each source that is broken on purpose fails its clause."""

import inspect
import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from datamodules.testing import DataModuleContract
from tests.core.numbers import Numbers, NumbersSource, write

COUNTER = itertools.count()


class GlobalRandom(NumbersSource):
    def read(self, rows, context):
        return {"x": np.random.random(len(rows))}


class ReusedBuffer(NumbersSource):
    buffer = np.zeros(99)

    def read(self, rows, context):
        self.buffer[: len(rows)] = rows
        return {"x": self.buffer[: len(rows)]}


class BatchStatistics(NumbersSource):
    def read(self, rows, context):
        return {"x": rows - rows.sum()}


class NoEmptyBatch(NumbersSource):
    def read(self, rows, context):
        return {"x": np.stack([self.groups[row] for row in rows])}


class UnstableGroups(NumbersSource):
    def __init__(self, inputs, bucket):
        super().__init__(inputs, bucket)
        self.groups = np.roll(self.groups, next(COUNTER))


class WritesBesideData(NumbersSource):
    def __init__(self, inputs, bucket):
        super().__init__(inputs, bucket)
        inputs[0].path.with_suffix(".index").touch()


class Counting(NumbersSource):
    reads = 0

    def read(self, rows, context):
        self.reads += 1
        return {"x": np.full(len(rows), self.reads)}


class CountingText(Counting):
    def read(self, rows, context):
        return {"x": [f"read {count}" for count in super().read(rows, context)["x"]]}


class CountingArrayOfText(Counting):
    def read(self, rows, context):
        return {"x": super().read(rows, context)["x"].astype(str)}


class CountingAfterTheHook(Counting):
    def finish(self, batch, context):
        return batch | {"x": batch["x"].numpy()}


class CountingObjects(Counting):
    def read(self, rows, context):
        return {"x": [SimpleNamespace(count=int(count)) for count in super().read(rows, context)["x"]]}


class SortedText(NumbersSource):
    def read(self, rows, context):
        return {"x": [f"row {row}" for row in sorted(rows.tolist())]}


class SharedLists(NumbersSource):
    def __init__(self, inputs, bucket):
        super().__init__(inputs, bucket)
        self.words = [["a", str(key)] for key in self.groups]

    def read(self, rows, context):
        return {"x": [self.words[row] for row in rows]}


class Broken(Numbers):
    def __init__(self, path, kind, **common):
        super().__init__(path, **common)
        self.kind = kind

    def open(self, inputs):
        if self.kind is None:
            self.hoard = np.zeros(10_000)
        return (self.kind or NumbersSource)(inputs, False)


@pytest.mark.parametrize(
    ("kind", "clause"),
    [
        (GlobalRandom, "loading_leaves_the_global_random_state_alone"),
        (GlobalRandom, "threads_never_change_a_value"),
        (ReusedBuffer, "a_batch_belongs_to_the_caller"),
        (BatchStatistics, "a_row_does_not_depend_on_the_rest_of_its_batch"),
        (NoEmptyBatch, "evaluation_scores_each_row_once_even_with_fewer_rows_than_ranks"),
        (UnstableGroups, "the_split_is_the_same_each_time_and_for_any_seed"),
        (UnstableGroups, "a_checkpoint_keeps_each_group_on_its_side"),
        (WritesBesideData, "loading_leaves_the_data_alone"),
        (Counting, "a_plain_loop_resumes_in_mid_epoch"),
        (Counting, "a_resumed_fit_ends_with_identical_weights"),
        (CountingText, "a_plain_loop_resumes_in_mid_epoch"),
        (CountingText, "a_resumed_fit_ends_with_identical_weights"),
        (CountingArrayOfText, "evaluation_is_in_source_order_and_never_changes"),
        (CountingAfterTheHook, "evaluation_is_in_source_order_and_never_changes"),
        (CountingAfterTheHook, "a_resumed_fit_ends_with_identical_weights"),
        (CountingObjects, "evaluation_is_in_source_order_and_never_changes"),
        (SortedText, "a_row_does_not_depend_on_the_rest_of_its_batch"),
        (SharedLists, "a_batch_belongs_to_the_caller"),
        (None, "a_pickle_carries_paths_and_not_data"),
    ],
)
def test_the_contract_fails_on_a_broken_source(tmp_path, kind, clause):
    file, check = write(tmp_path / "rows.txt", range(40)), getattr(DataModuleContract(), f"test_{clause}")

    def run(kind, folder):
        folders = [tmp_path / folder] * ("tmp_path" in inspect.signature(check).parameters)
        check(lambda **options: Broken(file, kind, **options), *folders)

    run(NumbersSource, "sound")
    with pytest.raises(ValueError if kind is NoEmptyBatch else AssertionError):
        run(kind, "broken")
