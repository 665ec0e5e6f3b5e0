"""What `save` does to the file that was there, and to its folder."""

import errno
import os
import signal
import stat
import subprocess
import sys

import pytest

import jaxquant as jq

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes, links and pipes")


@pytest.fixture(params=["nameless draft", "named draft"])
def either_draft(request, monkeypatch):
    if request.param == "named draft":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)


def failing_with(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.fixture
def foreign_file(path):
    if os.geteuid() != 0:
        pytest.skip("only root can give a file away")
    jq.save(path, "old")
    os.chown(path, 1234, 5678)
    return path


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, either_draft, monkeypatch):
    jq.save(path, "old")
    monkeypatch.setattr(os, "fsync", failing_with(errno.ENOSPC))
    with pytest.raises(OSError, match="No space"):
        jq.save(path, "new")
    assert jq.load(path) == "old"
    assert list(path.parent.iterdir()) == [path]


def test_so_does_a_killed_one(path):
    try:
        os.close(os.open(path.parent, os.O_TMPFILE | os.O_WRONLY))
    except (AttributeError, OSError):
        pytest.skip("this file system has no nameless files")
    jq.save(path, "old")
    program = (
        "import os, signal, sys, jaxquant\n"
        "os.fsync = lambda _: signal.raise_signal(signal.SIGKILL)\n"
        "jaxquant.save(sys.argv[1], 'new')"
    )
    assert subprocess.run([sys.executable, "-c", program, path]).returncode == -signal.SIGKILL
    assert jq.load(path) == "old"
    assert list(path.parent.iterdir()) == [path]


def test_modes_and_links_are_treated_as_open_treats_them(path, either_draft):
    ordinary, link = path.with_name("ordinary"), path.with_name("link")
    ordinary.touch()
    jq.save(path, 1)
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    os.utime(path, (0, 0))
    link.symlink_to(path)
    jq.save(link, 2)
    assert (jq.load(path), stat.S_IMODE(path.stat().st_mode)) == (2, 0o640)
    assert path.stat().st_mtime >= ordinary.stat().st_mtime


def test_the_owner_and_group_are_kept(foreign_file, either_draft):
    jq.save(foreign_file, "new")
    assert (foreign_file.stat().st_uid, foreign_file.stat().st_gid) == (1234, 5678)


def test_an_owner_that_cannot_be_kept_gives_a_warning(foreign_file, monkeypatch):
    monkeypatch.setattr(os, "chown", failing_with(errno.EPERM))
    with pytest.warns(UserWarning, match="cannot keep its owner"):
        jq.save(foreign_file, "new")
    assert jq.load(foreign_file) == "new"


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda path: path.touch(0o444), PermissionError, "read-only"),
        (lambda path: os.mkfifo(path), OSError, "a pipe"),
        (lambda path: path.mkdir(), IsADirectoryError, "a folder"),
    ],
)
def test_only_a_writable_file_is_replaced(path, make, error, message):
    make(path)
    before = path.stat()
    with pytest.raises(error, match=message):
        jq.save(path, 1)
    assert path.stat() == before


def test_a_missing_folder_is_explained(path):
    with pytest.raises(FileNotFoundError, match="folder does not exist"):
        jq.save(path / "inner", 1)


def test_the_longest_name(path):
    jq.save(longest := path.with_name("n" * 255), 1)
    assert jq.load(longest) == 1
