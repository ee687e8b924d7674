import errno
import os
import tempfile

import pytest

from batchspec.fast.collation.tally import Tally


def test_a_worker_that_cannot_write_its_counts_names_the_folder(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    tally = Tally()
    monkeypatch.setattr(os, "getpid", lambda: 0)
    monkeypatch.setattr("pathlib.Path.write_bytes", refuse)
    with pytest.raises(OSError, match=f"counts in {tmp_path}: No space left .* set TMPDIR"):
        _ = tally.counts
