"""Group keys for demos and scenes, which have names that users change and reuse.

A key is `name#digest`. The digest is of the content, so it tells two recordings of one name apart, and knows a
recording again after a rename or a copy.
"""

from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

IMAGE_BYTES = 1 << 16


def recording_key(name: str, poses: np.ndarray, image: str | Path | None = None) -> str:
    """The start of one `image` file tells apart scenes that were filmed along the same path."""
    content = xxhash.xxh3_64(poses.astype("<f4").tobytes())
    if image is not None:
        with suppress(FileNotFoundError), Path(image).open("rb") as stream:
            content.update(stream.read(IMAGE_BYTES))
    return f"{name}#{content.hexdigest()}"


def digests_of(keys: np.ndarray) -> np.ndarray:
    return np.array([key.rpartition("#")[2] for key in keys.tolist()], str)
