"""The contract holds for batches that are just what a collator returned, and for a mix of unlike members."""

import pytest
import torch

from datamodules import DatasetDataModule, MixedDataModule
from datamodules.testing import DataModuleContract
from tests.core.numbers import Numbers, write


def pairs(**arguments):
    items = [(torch.full((2,), float(row)), f"label {row % 3}") for row in range(40)]
    return DatasetDataModule(items, [f"patient {row // 2}" for row in range(40)], as_dict=False, **arguments)


class TestPlainBatches(DataModuleContract):
    @pytest.fixture
    def make(self):
        return pairs


class TestMix(DataModuleContract):
    @pytest.fixture
    def make(self, tmp_path_factory):
        file = write(tmp_path_factory.mktemp("mix") / "rows.txt", range(30))

        def make(**arguments):
            members = {"numbers": Numbers(file, **arguments), "pairs": pairs(**arguments)}
            return MixedDataModule(members, weights={"numbers": 1, "pairs": 2})

        return make
