"""Group keys: their two stored forms, and the hash that decides a group's side."""

import re
from typing import Any

import numpy as np
import xxhash

_WHOLE_NUMBER = re.compile(r"(-?[0-9]{1,20})(?:\.0)?")


class MissingKey(ValueError):
    """`count` keys are None, NaN or empty. The first of them is `value`, at `place`."""

    def __init__(self, name: str, place: int, value: str, count: int) -> None:
        super().__init__(f"{name} holds {value} at place {place:,}, which is not a key.")
        self.place, self.value, self.count = place, value, count


def as_keys(name: str, values: Any) -> np.ndarray:
    """The keys as int64 if they are an array of integers, and otherwise as text.

    Checkpoints and split files hold keys in this form, so it must not change. `name` is for messages.
    """
    try:
        keys = np.asarray(values)
    except ValueError:
        raise ValueError(f"{name} must hold one integer or string for each row, not lists of them.") from None
    if keys.ndim != 1:
        raise ValueError(f"{name} must hold one integer or string for each row, and has shape {keys.shape}.")
    if keys.dtype.kind in "iub":
        return keys.astype(np.int64, copy=False)
    if keys.dtype.kind in "OT":
        text = np.array([_as_text(name, key) for key in keys.tolist()], str)
    else:
        text = np.strings.decode(keys, "utf-8", "backslashreplace") if keys.dtype.kind == "S" else keys.astype(str)
    missing = (text == "") | np.strings.isspace(text)
    if keys.dtype.kind in "fmM":
        missing |= np.isnan(keys)
    elif isinstance(values, list | tuple):  # Among strings, NumPy has turned a NaN into the text "nan".
        for place in np.flatnonzero(text == "nan").tolist():
            missing[place] = _is_missing(values[place])
    if missing.any():
        place = int(missing.argmax())
        value = values[place] if isinstance(values, list | tuple) else keys[place]
        shown = "empty" if isinstance(value, str | bytes) else str(keys[place] if value is not None else None)
        raise MissingKey(name, place, shown, int(missing.sum()))
    return text


def _is_missing(key: Any) -> bool:
    try:
        return key is None or bool(key != key)
    except TypeError:  # pandas.NA is neither equal nor unequal to itself.
        return True


def _as_text(name: str, key: Any) -> str:
    """One key of an array of objects as text, which is empty for a missing key."""
    if isinstance(key, str):
        return key
    if isinstance(key, bytes):
        return key.decode("utf-8", "backslashreplace")
    kind: Any = type(key)
    shows_its_address = kind.__str__ is object.__str__ and kind.__repr__ is object.__repr__
    if shows_its_address or isinstance(key, np.ndarray | set | frozenset):
        raise ValueError(f"{name} holds a {kind.__name__}, which has no lasting text. Use integers or strings.")
    return "" if _is_missing(key) else str(key)


def hash_keys(keys: np.ndarray) -> np.ndarray:
    """A uint64 for each key, the same on every machine and in every release.

    An integer stands for itself. So does text that spells one, such as "7", "007" or "7.0", because tables change
    the type of a column of ids easily. Other text is hashed with XXH3, as UTF-8.
    """
    if keys.dtype.kind == "i":
        return keys.astype(np.uint64)
    digest, match = xxhash.xxh3_64_intdigest, _WHOLE_NUMBER.fullmatch
    hashes = (
        int(number[1]) % 2**64 if (number := match(key)) else digest(key.encode("utf-8", "surrogatepass"))
        for key in keys.tolist()
    )
    return np.fromiter(hashes, np.uint64, len(keys))
