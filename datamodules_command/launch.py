"""The entry point of the `datamodules` command. It cannot be in `train`, because that name may be the project's."""

from datamodules_command.project import make_project_importable

make_project_importable()  # On import, because a process that `ddp_spawn` starts imports this module and calls nothing.

from train.command import main  # noqa: E402

__all__ = ["main"]
