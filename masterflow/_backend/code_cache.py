"""Machine code kept on disk, so that the next process need not compile it again.

The cache only saves time, so a folder that cannot be used, or a damaged file, is passed over.
"""

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

import platformdirs

_MOST_FILES = 512


def _path(key: str) -> Path | None:
    folder = os.environ.get("MASTERFLOW_CACHE", platformdirs.user_cache_dir("masterflow"))
    name = f"{hashlib.sha256(key.encode()).hexdigest()}.kernel"
    return Path(os.path.expanduser(folder), name) if folder else None


def load(key: str) -> bytes | None:
    """The code that was stored under this key, if it is whole."""
    with contextlib.suppress(OSError):
        stored = path.read_bytes() if (path := _path(key)) else b""
        if hashlib.sha256(code := stored[32:]).digest() == stored[:32]:
            return code
    return None


def store(key: str, code: bytes) -> None:
    """Keep code, and drop the oldest if there are too many."""
    if path := _path(key):
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft = path.with_stem(uuid.uuid4().hex)  # others see the file whole, or not at all
            draft.write_bytes(hashlib.sha256(code).digest() + code)
            draft.replace(path)
            if len(files := list(path.parent.glob("*.kernel"))) > _MOST_FILES:
                for old in sorted(files, key=os.path.getmtime)[: -_MOST_FILES // 2]:
                    old.unlink()
