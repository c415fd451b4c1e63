from .camera import to_camera as to_camera
from .module import LiberoDataModule as LiberoDataModule
