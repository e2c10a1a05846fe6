"""RPDK, installed in a temporary folder. Unlike the checkout, any user can read it. Meson names the build."""

import os
import pathlib
import shutil
import tempfile

import launch

BUILD = pathlib.Path(os.environ["RPDK_BUILD"])

_folder = tempfile.TemporaryDirectory(prefix="rpdk-")
FOLDER = pathlib.Path(_folder.name)
FOLDER.chmod(0o755)
os.umask(0o022)

ROOT = FOLDER / "root"
with launch.Process(["meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", ROOT]) as meson:
    meson.await_exit()
[RUN] = ROOT.rglob("rpdk-run")


def share(file):
    """Returns a copy that any user can read and run."""
    copy = pathlib.Path(shutil.copy(file, tempfile.mkdtemp(dir=FOLDER)))
    for path in copy, copy.parent:
        path.chmod(0o755)
    return copy


ANNOUNCER = share(BUILD / "tests/programs/libannouncer.so")
