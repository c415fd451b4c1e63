"""Generated data in each source's own format."""

import shutil
import tempfile
from importlib import import_module
from pathlib import Path

from datamodules.core.errors import one_of, positive

SOURCES = {
    "drop7": "Drop7DataModule",
    "decisions": "DecisionsDataModule",
    "libero": "LiberoDataModule",
    "robot": "RobotDataModule",
    "multiview": "MultiViewDataModule",
    "ugc": "UGCDataModule",
}


def write_sample(source: str, folder: str | Path, scale: float = 1.0, seed: int = 0) -> Path:
    """Writes generated data into `folder` and returns it. If a file would be overwritten, writes nothing.

    Args:
        source: drop7, decisions, libero, robot, multiview or ugc.
        folder: Made if absent. It is then a valid `path` for the source's DataModule.
        scale: The amount of data, where 1 is enough for the demo.
        seed: Another seed gives other data.
    """
    write = import_module(f"datamodules.{one_of('source', source, SOURCES)}.sample").write
    folder = Path(folder).expanduser()
    with tempfile.TemporaryDirectory() as draft:
        write(Path(draft), positive("scale", scale), seed)
        moves = {file: folder / file.relative_to(draft) for file in Path(draft).rglob("*") if file.is_file()}
        if taken := [target for target in moves.values() if target.exists() or target.is_symlink()]:
            raise FileExistsError(f"{min(taken)}: exists, so nothing was written. Choose another folder.")
        for file, target in moves.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(file, target)
    return folder
