"""What every source costs on its way to a GPU, counted on the meta device and checked on CUDA where there is one."""

import pytest
import torch

import datamodules
from datamodules.core.samples import SOURCES
from datamodules.testing import Probe, quiet_trainer
from datamodules.testing.probes import tensors
from tests.devices import META, watch
from transforms import ColorJitter, Compose, RandomResizedCrop, pad_events

MOST_COPIES, MOST_OPERATIONS = 8, 60
AUGMENT = Compose([RandomResizedCrop(8), ColorJitter(0.2, 0.2, 0.2, 0.05)])
CASES = {
    **{source: (source, {}) for source in SOURCES},
    "ugc packed": ("ugc", {"packed": True, "transform": pad_events}),
    "libero enlarged": ("libero", {"image_size": 128}),
    "robot normalised": ("robot", {"windows": {"action": range(4)}, "normalize": "mean_std", "image_size": 80}),
    "multiview anchored": ("multiview", {"reference_camera": 0, "clip_depth": 3, "image_size": 80, "fit": "pad"}),
    **{f"{source} augmented": (source, {"transform": AUGMENT}) for source in ("libero", "robot", "multiview")},
}


@pytest.fixture(params=CASES)
def make(request, arguments):
    source, options = CASES[request.param]
    return lambda **more: getattr(datamodules, SOURCES[source])(**arguments(source) | options | more, batch_size=3)


def test_a_batch_crosses_in_a_few_copies_and_no_hook_waits(make):
    module = make(num_workers=0)
    expected = dict(tensors(next(iter(make().train_dataloader()))))
    batches = iter(module.train_dataloader().to(META))
    first, traffic = watch(lambda: next(batches))
    assert not traffic.waits
    assert all(tensor.is_contiguous() for tensor in traffic.copies)
    assert {name: (x.shape, x.dtype, x.device) for name, x in tensors(first)} == {
        name: (x.shape, x.dtype, META) for name, x in expected.items()
    }
    _, traffic = watch(lambda: next(batches))  # the first batch also uploads lookup tables
    assert not traffic.waits
    if module.transform is not AUGMENT:
        assert len(traffic.copies) <= MOST_COPIES
        assert len(traffic.operations) <= MOST_OPERATIONS


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("transform_on", ["device", "loader"])
def test_a_gpu_gets_the_same_batches_as_the_cpu(make, transform_on):
    on_gpu = list(make(transform_on=transform_on).train_dataloader().to("cuda"))
    assert all(tensor.is_cuda for _, tensor in tensors(on_gpu))
    expected = dict(tensors(list(make().train_dataloader())))
    torch.testing.assert_close(dict(tensors(on_gpu)), expected, check_device=False, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_trainer_fits_on_the_gpu(make):
    class Watcher(Probe):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            arrived.extend(tensor.is_cuda for _, tensor in tensors(batch))
            return batch

    arrived = []
    quiet_trainer(accelerator="cuda", fast_dev_run=True).fit(Watcher(), make())
    assert arrived
    assert all(arrived)
