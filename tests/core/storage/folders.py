def disk_bytes(folder):
    """What a folder takes up, with each file at its length or its blocks, whichever is more."""
    return sum(max(status.st_size, 512 * status.st_blocks) for status in (path.stat() for path in folder.rglob("*")))
