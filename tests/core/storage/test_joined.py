import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules.core.storage.joined import JoinedRows
from datamodules.core.storage.mapped import Mapped


@settings(max_examples=25, deadline=None)
@given(st.lists(st.sampled_from([1, 2, 511, 512, 513, 3000]), min_size=1, max_size=6), st.sampled_from([1, 8, 72]))
def test_rows_of_files_of_any_length_read_as_those_of_one(tmp_path_factory, counts, width):
    folder, rng = tmp_path_factory.mktemp("joined"), np.random.default_rng(0)
    parts = [rng.integers(256, size=(count, width), dtype=np.uint8) for count in counts]
    for number, part in enumerate(parts):
        part.tofile(folder / str(number))
    joined = JoinedRows([Mapped(folder / str(number), np.uint8, part.shape) for number, part in enumerate(parts)])
    rows = rng.permutation(sum(counts))
    assert np.array_equal(joined.take(rows), np.concatenate(parts)[rows])
    assert joined.take(rows[:0]).shape == (0, width)
