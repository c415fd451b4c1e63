"""The smallest source: a text file with one group key a line."""

import numpy as np

from datamodules import DataModule, Source


class NumbersSource(Source):
    def __init__(self, inputs, bucket):
        keys = [np.array(item.path.read_text().split(), np.int64) for item in inputs]
        self.groups = np.concatenate(keys)
        self.origins = np.repeat(np.arange(len(keys)), [len(part) for part in keys])
        self.lengths = self.groups % 5 if bucket else None

    def read(self, rows, context):
        return {"key": self.groups[rows], "noise": context.random_array(stream="own")}


class Numbers(DataModule):
    suffixes = (".txt",)

    def __init__(self, path, bucket=False, **common):
        super().__init__(path, **common)
        self.bucket = bucket

    def open(self, inputs):
        return NumbersSource(inputs, self.bucket)


def write(file, keys):
    file.write_text("\n".join(map(str, keys)))
    return file


def sides(module):
    return {split: module.groups(split).tolist() for split in ("train", "val", "test")}
