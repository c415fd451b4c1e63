"""The shipped configs, and the demo's changes to each."""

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


def data_arguments(name: str) -> dict[str, Any]:
    """The DataModule's arguments in a config."""
    file = find_config(name)
    with reading(file, "YAML", yaml.YAMLError):
        config = yaml.safe_load(file.read_bytes())
    data = config.get("data") if isinstance(config, dict) else None
    if not isinstance(data, dict):
        raise DataError(f"{file}: has no data section.")
    return data.get("init_args") or {} if "class_path" in data else data
