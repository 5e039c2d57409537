"""Files of `torch.save`: sound ones in every form, and damaged ones."""

import argparse
import io
import zipfile

import numpy as np
import pytest

from functional_optim import interop
from tests.support import assert_same_bits, require

torch = require("torch")

from tests.interop.runs import saved, trained  # noqa: E402

nn = torch.nn


def file_of(extra=None, **options):
    torch.save(saved(*trained(steps=1)) | (extra or {}), content := io.BytesIO(), **options)
    return content.getvalue()


def with_a_flipped_bit():
    content = bytearray(file_of())
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        content[content.index(archive.read("archive/data/0"))] ^= 1
    return content


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: b"", "is empty"),
        (lambda: b"hello world\n", "is no file of torch.save: it starts with b'hello"),
        (lambda: b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (lambda: file_of()[:-10], "is cut short"),
        (lambda: file_of(_use_new_zipfile_serialization=False)[:300], "is damaged or cut short"),
        (with_a_flipped_bit, "is damaged.*Bad CRC"),
        (lambda: file_of({"args": argparse.Namespace()}), "holds more than .*: argparse.Namespace"),
        (lambda: file_of({"best": np.float64(1)}), "holds more than .*: numpy._core.multiarray.scalar"),
        (lambda: file_of({"model": nn.Linear(1, 1)}), "holds more than .*: torch.nn.modules.linear.Linear"),
    ],
)
def test_a_damaged_or_refused_file_is_named_with_the_cause(content, message, tmp_path):
    (tmp_path / "run.pt").write_bytes(content())
    with pytest.raises(ValueError, match=f"run.pt {message}"):
        interop.from_checkpoint(tmp_path / "run.pt")


def test_sound_files_in_every_form_give_one_result(tmp_path):
    expected = interop.from_torch(*trained(steps=1))[::2]
    contents = [file_of(_use_new_zipfile_serialization=False), file_of({"args": argparse.Namespace()})]
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        contents.append(file_of())
    for index, content in enumerate(contents):
        (path := tmp_path / f"run {index}.pt").write_bytes(content)
        with torch.serialization.safe_globals([argparse.Namespace]):
            found = interop.from_checkpoint(str(path))
            torch.save(interop.to_checkpoint(*found, path), path)  # no tensor may still be a view of it
            interop.save_checkpoint(path, *found, like=path)
            assert_same_bits(interop.from_checkpoint(path)[::2], expected)
        assert_same_bits(found[::2], expected)
