from .module import MultiViewDataModule as MultiViewDataModule
from .overlap import pose_overlap as pose_overlap
from .overlap import select_by_overlap as select_by_overlap
from .scene import Scene as Scene
from .scene import View as View
from .scene import pinhole as pinhole
