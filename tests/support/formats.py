"""The stored samples of released formats."""

import gzip
import shutil


def unpack(sample, folder):
    """A working copy of a state folder whose database is kept compressed."""
    shutil.copytree(sample, folder, symlinks=True)
    (folder / "run.db").write_bytes(gzip.decompress((sample / "run.db.gz").read_bytes()))
    return folder
