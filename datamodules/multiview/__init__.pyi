from .module import MultiViewDataModule as MultiViewDataModule
