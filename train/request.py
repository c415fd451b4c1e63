"""From the words `SOURCE PATH [options] [--config FILE]` to a DataModule, for `inspect` and `cache build`."""

import json
import pkgutil
from dataclasses import dataclass, replace
from typing import Any

import yaml
from jsonargparse import ArgumentError, ArgumentParser

import datamodules
from datamodules.core.lightning.base import BaseDataModule
from datamodules.core.samples import SOURCES
from train.shipped import configured_data
from train.terminal import as_message


@dataclass(frozen=True)
class DataRequest:
    source: str | None
    paths: list[str]
    options: list[str]
    configs: list[str]

    def build(self) -> Any:
        """A new DataModule. The path and the options stand over the configs, and later configs win."""
        with as_message(ValueError, ArgumentError, yaml.YAMLError):
            source, paths = self._source_and_paths()
            kind = _class_of(source)
            _, given = configured_data(self.configs)
            if kind.__name__ == SOURCES["decisions"]:
                _, (shipped,) = configured_data(["decisions"])
                given.insert(0, {"tokenizer": shipped["tokenizer"]})
            if paths:  # The real path is put in after parsing, because not every name is valid YAML.
                given.append({"path": "PATH"})
            parser = ArgumentParser(prog="datamodules", exit_on_error=False)
            parser.add_class_arguments(kind, fail_untyped=False)
            parser.add_argument("--config", action="config")
            flags = [option.replace("--data.init_args.", "--").replace("--data.", "--") for option in self.options]
            configs = [f"--config={json.dumps(part, default=str, ensure_ascii=False)}" for part in given]
            arguments = parser.instantiate(parser.parse_args([*configs, *flags])).as_dict()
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
        configured, _ = configured_data(self.configs)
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
