"""Finding and reading configs, and the demo's changes to each shipped one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from datamodules.core.errors import DataError, reading
from datamodules.core.samples import SOURCES

DEMOS = {
    "drop7": "--model.width=32 --model.blocks=2 --data.batch_size=256 --trainer.max_epochs=4",
    "decisions": "--data.tokenizer=google/bert_uncased_L-2_H-128_A-2 --model.lr=5e-4 --trainer.max_epochs=5",
    "libero": "--data.image_size=112 --trainer.max_epochs=8",
    "robot": "--trainer.max_epochs=10",
    "multiview": "--trainer.max_epochs=8",
    "ugc": "--trainer.max_epochs=8",
}
"""What makes each config small enough to train on sample data within a minute on two cores."""


def find_config(name: str) -> Path:
    """The file of that name. If there is none, `drop7` and `configs/drop7.yaml` mean the shipped one."""
    source = name.removeprefix("configs/").removesuffix(".yaml")
    if Path(name).is_file() or source not in SOURCES:
        return Path(name)
    package = Path(__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"  # wheel or checkout
    return folder / f"{source}.yaml"


def read_config(file: Path) -> dict[str, Any]:
    """The settings in a YAML file. One that is empty, or all comments, has none."""
    with reading(file, "YAML"), file.open("rb") as stream:
        try:
            config = yaml.safe_load(stream)
        except yaml.YAMLError as error:
            raise ValueError(" ".join(str(error).split())) from error
    if not isinstance(config, dict | None):
        raise DataError(f"{file}: is not a config, which has sections such as data: and trainer:.")
    return config or {}


def configured_data(names: Sequence[str]) -> tuple[str | None, list[dict[str, Any]]]:
    """The DataModule's class, if these configs name one, and the arguments that each of them gives it."""
    class_path, arguments = None, []
    for file in map(find_config, names):
        data = read_config(file).get("data")
        if isinstance(data, str):  # A section may be the name of a file that holds it, or of a class.
            data = read_config(file.parent / data) if (file.parent / data).is_file() else {"class_path": data}
        if not isinstance(data, dict):
            continue
        if "class_path" in data:
            class_path = str(data.pop("class_path"))
        nested = data.pop("init_args", None) or {}
        if not isinstance(nested, dict):
            raise DataError(f"{file}: the data's init_args must be names with values, not {nested!r}.")
        arguments.append({str(key).removeprefix("init_args."): value for key, value in data.items()} | nested)
    if names and not arguments:
        raise DataError(f"{', '.join(names)}: has no data section.")
    return class_path, arguments
