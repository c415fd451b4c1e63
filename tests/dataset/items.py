"""Datasets as users write them."""

import os
import random

import numpy as np
import torch
from torch.utils.data import Dataset


def draws():
    return torch.tensor([random.random(), np.random.random(), torch.rand(())])


def augment(item):
    return item[0] + draws(), item[1]


class Plain(Dataset):
    def __init__(self, rows=24):
        self.targets = [row % 4 == 0 for row in range(rows)]

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, row):
        return torch.full((3,), float(row)), int(self.targets[row])


class Augmenting(Plain):
    def __getitem__(self, row):
        return augment(super().__getitem__(row))


class Where(Plain):
    def __getitem__(self, row):
        return {"process": os.getpid(), "large": torch.full((20_000,), float(row))}
