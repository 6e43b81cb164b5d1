import os
import stat

import pytest

from fxsplit.files import DiskCache, write_atomically


def test_a_file_is_replaced_and_nothing_else_is_left(tmp_path):
    write_atomically(tmp_path / "a.txt", "old")
    write_atomically(tmp_path / "a.txt", "né\n")
    assert (tmp_path / "a.txt").read_bytes() == b"n\xc3\xa9\n"
    assert [path.name for path in tmp_path.iterdir()] == ["a.txt"]


def test_a_failed_write_leaves_the_old_file(tmp_path):
    write_atomically(tmp_path / "a.txt", "old")
    with pytest.raises(UnicodeEncodeError):
        write_atomically(tmp_path / "a.txt", "\ud800")
    assert (tmp_path / "a.txt").read_text() == "old"
    assert [path.name for path in tmp_path.iterdir()] == ["a.txt"]


def test_a_symbolic_link_stays_a_link(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "a.txt")
    write_atomically(tmp_path / "link", "new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "a.txt").read_text() == "new"


def test_a_file_keeps_its_permissions_and_a_new_one_follows_the_umask(tmp_path):
    (tmp_path / "opened").touch()
    write_atomically(tmp_path / "a.txt", "old")
    assert (tmp_path / "a.txt").stat().st_mode == (tmp_path / "opened").stat().st_mode
    (tmp_path / "a.txt").chmod(0o640)
    write_atomically(tmp_path / "a.txt", "new")
    assert stat.S_IMODE((tmp_path / "a.txt").stat().st_mode) == 0o640


def test_a_user_without_a_home_has_no_cache(monkeypatch):
    monkeypatch.setenv("FXSPLIT_CACHE_DIR", "~no-such-user/cache")
    cache = DiskCache("numbers", str, int)
    cache.save("key", None, 1)
    assert cache.find("key", int) is None


def test_a_pipe_is_written_into():
    reader, writer = os.pipe()
    write_atomically(f"/dev/fd/{writer}", "text")
    assert os.read(reader, 10) == b"text"
    os.close(reader), os.close(writer)
