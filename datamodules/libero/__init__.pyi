from .module import LiberoDataModule as LiberoDataModule
