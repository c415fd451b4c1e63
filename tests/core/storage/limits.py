import resource
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def capped(kind, most):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@contextmanager
def little_memory():
    """On Linux, allocating more than 512 MiB in the block is a `MemoryError`, even if it is never touched."""
    if not (status := Path("/proc/self/statm")).exists():
        yield
        return
    with capped(resource.RLIMIT_AS, int(status.read_text().split()[0]) * resource.getpagesize() + (512 << 20)):
        yield


def open_files():
    return len(list(Path("/dev/fd").iterdir()))


def disk_bytes(folder):
    """What a folder takes up, with each file at its length or its blocks, whichever is more."""
    return sum(max(status.st_size, 512 * status.st_blocks) for status in (path.stat() for path in folder.rglob("*")))
