"""A server reads an attached table from its file, and from a copy only if it is told to."""

import os
import shutil

import numpy as np
import pytest
import redis
from served import rows_of

import embtier


@pytest.mark.parametrize("flags", [[], ["--writable"]])
def test_moved_accepts_a_copy_of_the_file_for_one_run(tmp_path, serve, flags):
    def ask(*more):
        server = serve(tmp_path / "store", *flags, *more)
        try:
            with redis.Redis("127.0.0.1", server.port) as client:
                return client.mget("t:5", "t:1234")
        finally:
            server.stop()

    # The file is too large to be hashed whole, so only its inode and times identify it.
    file, weights = tmp_path / "model.npy", rows_of(np.arange(40_000), 64)
    np.save(file, weights)
    with embtier.open(tmp_path / "store") as store:
        store.attach("t", file).upsert([5], -weights[5:6])
    expected = [(-weights[5]).tobytes(), weights[1234].tobytes()]
    assert ask() == expected

    os.replace(shutil.copy2(file, tmp_path / "copy.npy"), file)
    assert ask("--moved") == expected
    with pytest.raises(redis.ResponseError, match="may have been replaced"):
        ask()

    np.save(file, weights + 1)
    with pytest.raises(redis.ResponseError, match="model.npy"):
        ask("--moved")
