import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from benchmarks.bare_copy import bare_copy_rate
from benchmarks.data import WORKLOADS
from benchmarks.peers import Batches
from benchmarks.store import Store
from benchmarks.throughput import report
from datamodules.testing.probes import tensors
from transforms import pad_events


@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("name", WORKLOADS)
def test_peers_deliver_the_same_finished_batches_from_either_storage(name, tuned, tmp_path, encoder_folder, sample):
    workload, places = WORKLOADS[name], [3, 0, 2]
    options = {
        "drop7": {"mirror": False},
        "decisions": {"tokenizer": encoder_folder},
        "libero": {"image_size": 16},
        "multiview": {"cameras": [0]},
    }
    folder = workload.folder(tmp_path, 0.005) if name == "decisions" else sample(workload.source)
    module = workload.module(folder, cache_dir=tmp_path / "cache", **options.get(name, {}))
    store = Store.write(tmp_path / "store", module, png=not tuned, most_rows=4)
    expected = default_collate(module.dataset("train").__getitems__(places))
    rows = [store.as_bytes(place) for place in places]
    for columns in (store[np.array(places)], store.from_bytes({key: [x[key] for x in rows] for key in store.forms})):
        batch = pad_events(Batches(name, tuned, store, 3).collate(columns, **{"mirror": 0} if name == "drop7" else {}))
        torch.testing.assert_close(dict(tensors(batch)), dict(tensors(expected)))
        assert all(batch[key] == value for key, value in expected.items() if isinstance(value, list))
    if tuned:
        assert (bare_copy_rate(module, store, 2, 0.001) is None) == (name in ("drop7", "decisions"))


def test_the_headline_is_our_lead_over_the_fastest_peer():
    found = {"datamodules": [9, 12, 15], "DataLoader": [3], "grain": [4], "bare copy": [16]}
    assert "| ugc | 8 | **3.0x** | 75% | 12 ±25% |" in report({"ugc": {"8": found}})
