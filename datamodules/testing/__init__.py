"""The guarantees as a test class, for the built-in sources and for your own. Needs pytest."""

from datamodules.testing.contract import DataModuleContract
from datamodules.testing.probes import Probe, assert_same, quiet_trainer

__all__ = ["DataModuleContract", "Probe", "assert_same", "quiet_trainer"]
