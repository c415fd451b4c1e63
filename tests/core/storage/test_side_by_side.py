from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules.core.storage.mapped import Mapped, map_npy
from datamodules.core.storage.side_by_side import SHARED_COPY_BYTES, SideBySide

FORMS = {
    "plain": lambda rows: rows,
    "narrower": lambda rows: rows.astype(np.float16),
    "big-endian": lambda rows: rows.astype(">f4"),
    "by column": np.asfortranarray,
}


@settings(max_examples=40, deadline=None)
@given(
    st.lists(st.sampled_from([0, 1, 7, 8, 31, 32, 33]), min_size=1, max_size=4),
    st.sampled_from([1, 3, 32, 1024]),
    st.sampled_from(list(FORMS)),
    st.booleans(),
)
def test_rows_and_padding_come_from_any_files_in_one_call(tmp_path_factory, counts, width, form_of_last, many):
    folder, rng = tmp_path_factory.mktemp("files"), np.random.default_rng(0)
    parts = [rng.integers(1, 1000, (count, 2, width)).astype(np.float32) for count in counts]
    for number, part in enumerate(parts):
        form = FORMS[form_of_last if 0 < number == len(parts) - 1 else "plain"]
        np.save(folder / f"{number}.npy", form(part.reshape(-1, width)))
    table = SideBySide([map_npy(folder / f"{number}.npy") for number in range(len(parts))], (2, width))
    places = np.concatenate(
        [*(start + np.arange(n) for start, n in zip(table.starts, counts, strict=True)), [table.zeros]]
    )
    expected = np.concatenate([*parts, np.zeros((1, 2, width), np.float32)])
    chosen = rng.integers(len(places), size=SHARED_COPY_BYTES // expected[0].nbytes + 1 if many else 50)
    np.testing.assert_array_equal(table.take(places[chosen]), expected[chosen], strict=True)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_each_file_takes_one_more_mapping_until_the_table_is_freed(tmp_path):
    """A process may have only so many, and a gap between two files would count as one."""

    def mappings():
        return Path("/proc/self/maps").read_text().splitlines()

    files = []
    for number in range(20):
        (file := tmp_path / str(number)).write_bytes(bytes(72))
        files.append(Mapped(file, np.uint8, (1, 72)))
    before = len(mappings())
    table = SideBySide(files, (72,))
    assert len(mappings()) - before < 30
    assert sum(str(tmp_path) in line for line in mappings()) == 40
    del table
    assert sum(str(tmp_path) in line for line in mappings()) == 20
