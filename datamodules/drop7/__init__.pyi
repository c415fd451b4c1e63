from .module import Drop7DataModule as Drop7DataModule
