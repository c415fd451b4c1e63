"""Several DataModules as one."""
