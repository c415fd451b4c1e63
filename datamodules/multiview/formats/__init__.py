"""One reader a format. Each describes a scene in the terms of `multiview.scene`."""
