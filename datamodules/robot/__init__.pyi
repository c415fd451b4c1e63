from .module import RobotDataModule as RobotDataModule
