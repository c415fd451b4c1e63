"""LIBERO demos, as HDF5 files and as folders of frames.

Each episode's `details` hold `task_name`, as the files call the task, `listed_task`, LIBERO's own name for it or
None, and `world_to_camera`, the matrix of the agent's view or None.
"""
