"""The Drop7 DataModule."""

from typing import TYPE_CHECKING, Unpack

from datamodules.core.errors import flag
from datamodules.core.lightning.arguments import CommonArguments
from datamodules.core.lightning.module import DataModule
from datamodules.core.source import Batch
from datamodules.core.storage.paths import Input, PathArgument
from datamodules.drop7.source import Drop7Source

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Drop7DataModule(DataModule[Drop7Source]):
    """Drop7 positions from `.states` files, split by the seed of their game."""

    suffixes = (".states",)

    def __init__(
        self,
        path: PathArgument,
        mirror: bool = True,
        keep_explored: bool = True,
        *,
        batch_size: int = 1024,
        **common: Unpack[CommonArguments],
    ) -> None:
        """Takes the arguments of `DataModule` too.

        Args:
            path: `.states` files, or folders of them.
            mirror: Whether training flips each row left to right with probability one half.
            keep_explored: Whether to load the moves that were played at random.
            batch_size: Rows per process.
        """
        super().__init__(path, batch_size=batch_size, **common)
        self.mirror, self.keep_explored = flag("mirror", mirror), flag("keep_explored", keep_explored)

    def open(self, inputs: list[Input]) -> Drop7Source:
        return Drop7Source(inputs, self.mirror, self.keep_explored, self.cache)

    def draw(self, figure: "Figure", batch: Batch) -> None:
        from datamodules.drop7.plot import draw

        draw(figure, batch)
