"""From the words `SOURCE PATH [options] [--config FILE]` to a DataModule, for `inspect` and `cache build`."""

import json
import pkgutil
from dataclasses import dataclass, replace
from typing import Any

import yaml
from jsonargparse import ArgumentError, ArgumentParser

import datamodules
from datamodules.core.errors import reading
from datamodules.core.lightning.base import BaseDataModule
from datamodules.core.samples import SOURCES
from train.shipped import data_arguments, find_config
from train.terminal import as_message


@dataclass(frozen=True)
class DataRequest:
    source: str | None
    paths: list[str]
    options: list[str]
    config: str | None

    def build(self) -> Any:
        """A new DataModule. The path and the options stand over the config."""
        with as_message(ValueError, ArgumentError, yaml.YAMLError):
            source, paths = self._source_and_paths()
            kind = _class_of(source)
            given: dict[str, Any] = data_arguments(self.config) if self.config else {}
            if kind.__name__ == SOURCES["decisions"]:
                given.setdefault("tokenizer", data_arguments("decisions")["tokenizer"])
            if paths:
                given["path"] = "PATH"  # The real one is put in after parsing, because not every name is valid YAML.
            parser = ArgumentParser(prog="datamodules", exit_on_error=False)
            parser.add_class_arguments(kind, fail_untyped=False)
            parser.add_argument("--config", action="config")
            flags = [option.replace("--data.init_args.", "--").replace("--data.", "--") for option in self.options]
            config = json.dumps(given, default=str, ensure_ascii=False)
            arguments = parser.instantiate(parser.parse_args([f"--config={config}", *flags])).as_dict()
            del arguments["config"]
            if len(paths) == 1:
                arguments["path"] = yaml.safe_load(paths[0]) if paths[0].startswith("{") else paths[0]
            elif paths:
                arguments["path"] = paths
            return kind(**arguments)

    def unsplit(self) -> "DataRequest":
        """The same data with all of it in train, for data that has too few groups to be split."""
        whole = ["--fractions=[1, 0, 0]", "--folds=null", "--fold=null", "--split_file=null"]
        return replace(self, options=[*self.options, *whole])

    @property
    def name(self) -> str:
        return self._source_and_paths()[0]

    def _source_and_paths(self) -> tuple[str, list[str]]:
        """SOURCE may be left out if the config names a class. A first word that is no source is then a path."""
        configured = _class_path_in(self.config) if self.config else None
        if self.source is None:
            if configured is None:
                raise ValueError(f"Name a SOURCE ({', '.join(SOURCES)} or module.Class), or a --config that does.")
            return configured, self.paths
        if configured is not None:
            try:
                _class_of(self.source)
            except ValueError:
                return configured, [self.source, *self.paths]
        return self.source, self.paths


def _class_path_in(config: str) -> str | None:
    file = find_config(config)
    with reading(file, "YAML", yaml.YAMLError):
        content = yaml.safe_load(file.read_bytes())
    data = content.get("data") if isinstance(content, dict) else None
    return data.get("class_path") if isinstance(data, dict) else None


def _class_of(source: str) -> type:
    name = SOURCES.get(source, source)
    try:
        found = pkgutil.resolve_name(name) if "." in name or ":" in name else getattr(datamodules, name)
    except (ImportError, AttributeError, ValueError) as error:
        found = error
    if not (isinstance(found, type) and issubclass(found, BaseDataModule)):
        raise ValueError(
            f"SOURCE must be {', '.join(SOURCES)} or a DataModule's module.Class, not {source!r} ({found})."
        )
    return found
