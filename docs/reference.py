"""Builds the API reference from the docstrings: `python docs/reference.py FOLDER`."""

import importlib
import inspect
import sys
import warnings
from pathlib import Path
from typing import Unpack, get_args, get_origin

import pdoc.doc
import pdoc.render
from lightning.pytorch import LightningDataModule

import datamodules


def public_modules() -> list[str]:
    """The packages whose names users import. A source lists its own in a stub, as `datamodules` does."""
    stubs = sorted(Path(datamodules.__file__).parent.glob("*/__init__.pyi"))
    return ["datamodules", *(f"datamodules.{stub.parent.name}" for stub in stubs), "datamodules.testing", "transforms"]


def documented(name: str) -> pdoc.doc.Module:
    """Pdoc reads a module's `__dict__`, where a lazy name does not appear by itself."""
    module = importlib.import_module(name)
    vars(module).update({public: getattr(module, public) for public in module.__all__})
    for public in module.__all__:
        if isinstance(value := getattr(module, public), type) and issubclass(value, LightningDataModule):
            simplify_typing(value)
    page = pdoc.doc.Module(module)
    for member in page.members.values():
        if isinstance(member, pdoc.doc.Class):
            member.own_members = shown_members(member)
    return page


def simplify_typing(cls: type) -> None:
    """Pdoc lets the base of a generic class hide the class's own methods, and cannot print `Unpack`."""
    if "__orig_bases__" in vars(cls):
        del cls.__orig_bases__
    annotations = cls.__init__.__annotations__
    annotations |= {name: get_args(kind)[0] for name, kind in annotations.items() if get_origin(kind) is Unpack}


def shown_members(cls: pdoc.doc.Class) -> list[pdoc.doc.Doc]:
    """The constructor, what a class defines, and what it inherits from our classes that have no entry of their own.

    The attributes that merely store a constructor's arguments are left out.
    """

    public_bases = [base for base in cls.obj.__mro__[1:] if base.__name__ in datamodules.__all__]
    elsewhere = {ancestor.__name__ for base in public_bases for ancestor in base.__mro__}

    def is_shown(member: pdoc.doc.Doc) -> bool:
        if member.kind == "variable" and not member.docstring and member.annotation is inspect.Signature.empty:
            return False
        module, owner = member.taken_from[0], member.taken_from[1].partition(".")[0]
        return module.startswith(("datamodules", "transforms")) and owner not in elsewhere

    return [member for name, member in cls.members.items() if name == "__init__" or is_shown(member)]


def as_html(module: pdoc.doc.Module, modules: dict[str, pdoc.doc.Module]) -> str:
    page = pdoc.render.html_module(module, modules)
    if missing := [name for name in module.obj.__all__ if f'id="{name}"' not in page]:
        raise SystemExit(f"The reference of {module.name} lacks {', '.join(missing)}.")
    return page


def build(folder: Path) -> None:
    warnings.filterwarnings("ignore", "Cannot determine where")  # said of each key that a TypedDict inherits
    modules = {name: documented(name) for name in public_modules()}
    pdoc.render.configure(docformat="google", show_source=False)
    files = {"index.html": pdoc.render.html_index(modules), "search.js": pdoc.render.search_index(modules)}
    files |= {f"{name.replace('.', '/')}.html": as_html(module, modules) for name, module in modules.items()}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    print(f"The reference is at {folder / 'index.html'}")


if __name__ == "__main__":
    build(Path(sys.argv[1]))
