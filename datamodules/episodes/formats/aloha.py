"""The HDF5 files of ALOHA and ACT, one an episode.

Observation `t` is from before action `t`, and pictures are stored upright.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import h5py

from datamodules.episodes.episode import CAMERA_PREFIX, Episode, text_of_name
from datamodules.episodes.formats.hdf5 import Arrays, datasets_in
from datamodules.episodes.request import Request

FPS = 50.0  # the files do not state it
_POSITIONS = "observation.qpos"


def read(file: Path, content: h5py.File, request: Request) -> Iterator[Episode]:
    """The files hold no language. ALOHA keeps each task in a folder of its name, so that is the task."""
    arrays = Arrays(file, content, "action")
    for name, dataset in datasets_in(content, "observations").items():
        arrays.add_observation(name, dataset)
    for name, dataset in datasets_in(content, "observations/images").items():
        arrays.pictures[CAMERA_PREFIX + name] = dataset
    for name, dataset in datasets_in(content, "observations/images_depth").items():
        arrays.pictures[f"{CAMERA_PREFIX}{name}_depth"] = dataset
    for name, dataset in datasets_in(content).items():
        if name not in ("action", "compress_len"):
            arrays.add(name, dataset, optional=True)
    number = int((re.findall(r"\d{1,18}", file.stem) or [0])[-1])
    state = [_POSITIONS] if _POSITIONS in arrays.numbers else []
    # The recorder gave RGB to an encoder that expects BGR, so its JPEG files have red and blue exchanged.
    yield arrays.episode(request, "ALOHA", number, FPS, text_of_name(file.parent.name), state, swap_red_blue=True)
