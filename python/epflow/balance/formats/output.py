"""Writes an output file, and changes nothing about it but its contents."""

import os
import re
import secrets
import shutil
import sys
from pathlib import Path

_MOST_LINKS = 40  # the kernel's limit
_DESCRIPTOR = re.compile(r"/proc/([0-9]+)(?:/task/[0-9]+)?/fd/([0-9]+)")


def identity(path: Path) -> object:
    """Equal for all names of one file, also before it exists."""
    if not path.exists():
        return os.path.realpath(path)
    status = path.stat()
    return status.st_dev, status.st_ino


def is_open_as(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except OSError:
        return False


def write_atomically(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, whole, even if this process dies midway.

    What a rename would harm is written in place: a stream such as /dev/stdout, which goes on from
    where it is, and a file whose owner this process could not give to a new one.
    """
    data = text.encode("utf-8", "replace")
    try:
        if (descriptor := _descriptor_of(path)) is not None:
            sys.stdout.flush()
            with open(descriptor, "wb", closefd=False) as stream:
                stream.write(data)
        elif _link_in_proc(path) or (path.exists() and not path.is_file()):
            with path.open("ab") as stream:
                stream.write(data)
        elif not _replace(Path(os.path.realpath(path)), data):
            path.write_bytes(data)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def _link_in_proc(path: Path) -> re.Match[str] | None:
    """Follows links one at a time, because the last leads from the descriptor to its file."""
    for _ in range(_MOST_LINKS):
        path = Path(os.path.realpath(path.parent), path.name)
        if (found := _DESCRIPTOR.fullmatch(str(path))) or not path.is_symlink():
            return found
        path = path.parent / os.readlink(path)
    return None


def _descriptor_of(path: Path) -> int | None:
    found = _link_in_proc(path)
    if found and found[1] == os.readlink("/proc/self"):
        return int(found[2])
    return next((standard for standard in (1, 2) if is_open_as(path, standard)), None)


def _replace(target: Path, data: bytes) -> bool:
    draft = target.with_name(f".epflow-{secrets.token_hex(8)}")
    try:
        with draft.open("xb") as file:
            if target.exists() and not _copy_access(target, draft):
                return False
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        if draft.exists():
            draft.unlink()
    return True


def _copy_access(source: Path, draft: Path) -> bool:
    """The owner, the group, the mode and, among the extended attributes, the access list."""
    old, new = source.stat(), draft.stat()
    if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
        try:
            os.chown(draft, old.st_uid, old.st_gid)
        except OSError:
            return False
    shutil.copystat(source, draft)
    return True
