from .module import UGCDataModule as UGCDataModule
