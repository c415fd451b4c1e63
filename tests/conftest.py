import importlib
import logging
import os
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from datamodules import write_sample

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
SCALES = {"drop7": 0.03, "decisions": 0.05, "libero": 0.2, "robot": 0.2, "multiview": 0.4, "ugc": 0.05}

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck), max_examples=60
)
settings.load_profile("seeded")
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
torch.set_num_threads(1)  # the suite runs in two processes


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["DATAMODULES_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    """`sample(source)` is a folder of generated data, which a test must not change."""
    return cache(lambda source: write_sample(source, tmp_path_factory.mktemp(source), SCALES[source]))


@pytest.fixture(scope="session")
def real():
    if not (SHARED / "data").is_dir():
        pytest.skip("needs the real files in ../shared/data")
    return SHARED / "data"


@pytest.fixture(scope="session")
def reference():
    """`reference(source)` is the format's original loader."""
    if not (SHARED / "reference").is_dir():
        pytest.skip("needs the original loaders in ../shared/reference")
    sys.path.append(str(SHARED))
    return lambda source: importlib.import_module(f"reference.{source}")


@pytest.fixture(scope="session")
def encoder_folder(tmp_path_factory):
    """A tiny BERT with random weights, and a tokenizer that spells out any word that it does not know."""
    from tests.decisions.helpers import write_encoder

    return write_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def arguments(sample, encoder_folder):
    """`arguments(source)` make a small DataModule over generated data."""
    extra = {
        "decisions": {"tokenizer": str(encoder_folder)},
        "libero": {"image_size": 24},
        "robot": {"image_size": 16, "windows": {"action": [0, 1, 2]}, "normalize": "mean_std"},
        "multiview": {"num_frames": 5, "frame_stride": 2, "image_size": [12, 16]},
    }
    return lambda source: {"path": str(sample(source)), **extra.get(source, {})}
