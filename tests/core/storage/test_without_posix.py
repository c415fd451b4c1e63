"""What Windows lacks is taken away, as far as that can be done on another system."""

import ast

import numpy as np
import pytest

from datamodules.core.storage import joined, mapped, side_by_side, space
from datamodules.core.storage.cache import Cache
from datamodules.media.images import ImageFiles
from datamodules.media.store import FrameStore
from tests.conftest import ROOT
from tests.media.files import SIZE, picture, read, write_images


@pytest.fixture(autouse=True)
def without_posix(monkeypatch):
    for module in (mapped, side_by_side, space):
        monkeypatch.setattr(module, "IS_POSIX", False)
    for module in (mapped, side_by_side):
        monkeypatch.setattr(module, "libc", None)


def test_no_module_needs_posix_to_be_imported():
    for file in (ROOT / "datamodules").rglob("*.py"):
        statements = [x for x in ast.parse(file.read_bytes()).body if isinstance(x, ast.Import | ast.Expr)]
        for text in map(ast.unparse, statements):
            assert not text.startswith(("import fcntl", "import resource", "os.register_at_fork")), file


def test_files_are_mapped_and_joined(tmp_path):
    parts = np.split(np.arange(60, dtype=np.uint8).reshape(20, 3), [1, 8])
    for number, part in enumerate(parts):
        np.save(tmp_path / f"{number}.npy", part)
    rows = np.array([19, 0, 8, 7, 1, 0])
    table = joined.JoinedRows([mapped.map_npy(tmp_path / f"{number}.npy") for number in range(3)])
    assert np.array_equal(table.take(rows), np.concatenate(parts)[rows])


def test_data_loads_with_no_cache_and_one_log_line(tmp_path, caplog):
    cache = Cache(tmp_path / "cache")
    assert cache.arrays("test", [], lambda: [{"x": np.arange(3)}])["x"].tolist() == [0, 1, 2]
    store = FrameStore([ImageFiles(tmp_path, write_images(tmp_path, 2))], SIZE, cache)
    assert np.array_equal(read(store, 0, [1])[0], picture(1, SIZE))
    assert (caplog.text.count("WSL"), cache.folder.exists()) == (1, False)
