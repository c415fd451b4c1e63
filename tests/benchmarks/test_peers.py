import numpy as np
import pytest
import torch

from benchmarks.data import WORKLOADS
from benchmarks.peers import Batches
from benchmarks.store import Store
from datamodules.core.loading.batches import BatchMaker
from datamodules.testing.probes import tensors


@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("name", WORKLOADS)
def test_peers_deliver_the_same_finished_batches_from_either_storage(name, tuned, tmp_path, encoder_folder, sample):
    workload = WORKLOADS[name]
    options = {"decisions": {"tokenizer": encoder_folder}, "libero": {"image_size": 16}, "multiview": {"cameras": [0]}}
    folder = workload.folder(tmp_path, 0.005) if name == "decisions" else sample(workload.source)
    module = workload.module(folder, cache_dir=tmp_path / "cache", **options.get(name, {}))
    store, places = Store.write(tmp_path / "store", module, png=not tuned), np.array([3, 0, 2])
    expected, _ = next(BatchMaker(module.source, None, "val", 0, 0).finished([module.indices("train")[places]]))
    rows = [store.as_bytes(place) for place in places]
    for columns in (store[places], store.from_bytes({key: [row[key] for row in rows] for key in store.forms})):
        batch = Batches(name, tuned, store, 3).collate(columns, **{"mirror": 0} if name == "drop7" else {})
        torch.testing.assert_close(dict(tensors(batch)), dict(tensors(expected)))
