"""Machine code kept on disk, so that the next process need not compile it again.

The cache only saves time, so a folder that cannot be used is passed over. So is a file that is
damaged, or that another process is still writing: zlib's checksum finds both.
"""

import contextlib
import hashlib
import os
import zlib
from pathlib import Path

import platformdirs

_MOST_FILES = 512  # as the manual promises


def _path(key: str) -> Path | None:
    """None if the user has turned the cache off."""
    folder = os.environ.get("MASTERFLOW_CACHE", platformdirs.user_cache_dir("masterflow"))
    name = hashlib.sha256(key.encode()).hexdigest() + ".kernel"
    return Path(os.path.expanduser(folder), name) if folder else None


def load(key: str) -> bytes | None:
    """The code that was stored under this key, if it is whole."""
    if path := _path(key):
        with contextlib.suppress(OSError, zlib.error):
            return zlib.decompress(path.read_bytes())
    return None


def store(key: str, code: bytes) -> None:
    """Keep code. If there are then too many files, the older half goes."""
    if path := _path(key):
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.write_bytes(zlib.compress(code))
            files = list(path.parent.glob("*.kernel"))
            if len(files) > _MOST_FILES:
                for old in sorted(files, key=os.path.getmtime)[: -_MOST_FILES // 2]:
                    old.unlink()
