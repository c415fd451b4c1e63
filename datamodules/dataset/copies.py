"""An item that a transform may write to.

A dataset in memory hands out its own dicts and views of its own arrays. A transform that changed those would
change the user's data, and each epoch would augment the result of the one before.
"""

import copy
from typing import Any

import numpy as np
import torch

LARGEST_COPIED = 1 << 20  # bytes; a transform may want a small crop of a larger array, or of a mapped file


def own_copy(item: Any) -> Any:
    """`item` with new dicts, lists and tuples, and new small arrays."""
    if type(item) is np.ndarray:
        return item.copy("K") if item.nbytes <= LARGEST_COPIED else item
    if isinstance(item, torch.Tensor):
        return item.clone() if item.layout == torch.strided and item.nbytes <= LARGEST_COPIED else item
    if isinstance(item, dict):
        result = copy.copy(item)
        result.update({key: own_copy(value) for key, value in item.items()})
        return result
    if type(item) in (list, tuple):
        return type(item)([each if type(each) in (int, float, str) else own_copy(each) for each in item])
    return item
