import gzip
import os
import shutil
from contextlib import closing

import pytest

from streamproc.collectors.log_files import BLOCK_BYTES, FollowedFile


@pytest.fixture
def path(tmp_path):
    old_path = tmp_path / "yarn.log.9"
    old_path.write_text("long ago\n")
    os.utime(old_path, (0, 0))
    path = tmp_path / "yarn.log"
    path.write_text("one\n")
    return path


@pytest.fixture
def read_new_lines(path):
    with closing(FollowedFile(path)) as file:

        def read_lines():
            # The first call detects a rotation, and the second reads the new file.
            blocks = [*file.read_new_blocks(), *file.read_new_blocks()]
            return [line for block in blocks for line in block.decode().splitlines()]

        assert read_lines() == ["one"]
        yield read_lines


def append_text(path, text):
    with path.open("a") as file:
        file.write(text)


def test_partial_line_is_buffered_until_complete(path, read_new_lines):
    append_text(path, "is : 1")
    assert read_new_lines() == []
    append_text(path, "43\n")
    assert read_new_lines() == ["is : 143"]


def test_renamed_file_is_drained_before_new_file(path, read_new_lines):
    append_text(path, "two\n")
    rotated_path = path.rename(f"{path}.1")
    assert read_new_lines() == ["two"]
    path.touch()
    assert read_new_lines() == []
    append_text(rotated_path, "three\n")
    append_text(path, "four\n")
    assert read_new_lines() == ["three", "four"]
    assert read_new_lines() == []


def test_multiple_rotations_between_polls_are_read_in_order(path, read_new_lines):
    append_text(path, "two\n")
    path.rename(f"{path}.3")
    path.with_name("yarn.log.2.gz").write_bytes(gzip.compress(b"three\n"))
    newest_path = path.with_name("yarn.log.1")
    newest_path.write_text("four\n")
    os.utime(newest_path, (newest_path.stat().st_mtime + 5,) * 2)
    path.write_text("five\n")
    assert read_new_lines() == ["two", "three", "four", "five"]


def test_copy_truncate_is_detected_after_file_regrows(path, read_new_lines):
    append_text(path, "two\n")
    shutil.copy(path, f"{path}-20260504")
    path.write_text("three, which is longer than all before\n")
    assert read_new_lines() == ["two", "three, which is longer than all before"]


def test_gzipped_copy_is_read_from_previous_offset(path, read_new_lines):
    # The read offset is beyond the first decompressed chunk.
    append_text(path, "filler\n" * (BLOCK_BYTES // 4) + "tw")
    assert set(read_new_lines()) == {"filler"}
    append_text(path, "o\n")
    path.with_name("yarn.log.1.gz").write_bytes(gzip.compress(path.read_bytes()))
    path.write_text("three\n")
    assert read_new_lines() == ["two", "three"]


def test_leading_nul_bytes_after_truncation_are_skipped(path, read_new_lines):
    path.write_bytes(b"\0" * 4 + b"two\n")
    assert read_new_lines() == ["two"]


def test_deleted_file_is_read_when_recreated(path, read_new_lines):
    path.unlink()
    assert read_new_lines() == []
    path.write_text("two\n")
    assert read_new_lines() == ["two"]
