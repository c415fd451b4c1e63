"""Builds the API reference from the docstrings: `python docs/reference.py FOLDER`."""

import importlib
import sys
import warnings
from pathlib import Path

import pdoc.doc
import pdoc.render

import datamodules


def public_modules() -> list[str]:
    """The packages whose names users import. A source lists its own in a stub, as `datamodules` does."""
    stubs = sorted(Path(datamodules.__file__).parent.glob("*/__init__.pyi"))
    return ["datamodules", *(f"datamodules.{stub.parent.name}" for stub in stubs), "datamodules.testing", "transforms"]


def documented(name: str) -> pdoc.doc.Module:
    """Pdoc reads a module's `__dict__`, where a lazy name does not appear by itself."""
    module = importlib.import_module(name)
    vars(module).update({public: getattr(module, public) for public in module.__all__})
    return pdoc.doc.Module(module)


def build(folder: Path) -> None:
    warnings.filterwarnings("ignore", "Cannot determine where")  # said of each key that a TypedDict inherits
    modules = {name: documented(name) for name in public_modules()}
    pdoc.render.configure(docformat="google", show_source=False)
    files = {"index.html": pdoc.render.html_index(modules), "search.js": pdoc.render.search_index(modules)}
    for name, module in modules.items():
        page = files[f"{name.replace('.', '/')}.html"] = pdoc.render.html_module(module, modules)
        if missing := [public for public in module.obj.__all__ if f'id="{public}"' not in page]:
            raise SystemExit(f"The reference of {name} lacks {', '.join(missing)}.")
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    print(f"The reference is at {folder / 'index.html'}")


if __name__ == "__main__":
    build(Path(sys.argv[1]))
