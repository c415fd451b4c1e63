"""The hooks that augment pictures.

They have a folder of their own because the command joins `transforms` with a project's package of that name, whose
own `crop.py` or `augmentation.py` would hide ours.
"""
