"""A serving plan, against a real Redis and a real publish."""

import shutil
import subprocess

import numpy as np
import pytest
import redis
from served import PROGRAM

import embtier

pytestmark = pytest.mark.filterwarnings("ignore:The workload is too short")


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "profile.json").write_text("{}")
    defaults = {"batch": 4, "dram": "1MiB", "profile": tmp_path / "profile.json"}
    return lambda **options: embtier.plan([1, 2, 1, 3], **defaults | options)


@pytest.mark.parametrize("dim", [4, 50, 64, 256])
def test_redis_takes_the_memory_that_the_plan_says(plan, real_redis, dim):
    client, rows = redis.Redis("127.0.0.1", real_redis()), 12_000
    client.set("first", bytes(4 * dim))
    before = client.info()["used_memory"]
    for start in range(0, rows, 20):
        client.mset({f"t:{10**8 + key}": bytes(4 * dim) for key in range(start, start + 20)})
    measured = (client.info()["used_memory"] - before) / rows
    client.close()
    planned = plan(dim=dim, table_rows=10**9)["redis"]["ram_bytes"] / 10**9
    # Other builds of Redis save up to 24 bytes a key, with smaller entries or finer allocations.
    assert measured - 16 <= planned <= measured + 24


def file_sizes(*folders):
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    return {path: path.stat().st_size for path in files}


def test_a_publish_fits_the_disk_that_the_plan_leaves(plan, tmp_path):
    rows, dim, build, live = 70_000, 32, tmp_path / "build", tmp_path / "live"
    for night in range(3):
        shutil.rmtree(build, ignore_errors=True)
        with embtier.open(build, dram="16MiB") as store:
            keys = np.random.default_rng(night).integers(2**62, size=rows)
            store.create_table("t", dim=dim).upsert(keys, np.ones((rows, dim), np.float32))
        before = file_sizes(build, live)
        subprocess.run([PROGRAM, "publish", build, live], check=True, capture_output=True)
    # Nothing is deleted until the new files are complete, so all of these were there at once.
    peak = sum((before | file_sizes(build, live)).values())
    best = plan(dim=dim, table_rows=rows, serve=True)["recommendation"]
    assert best["drive_bytes"] == best["disk_bytes"] + best["publish_disk_bytes"]
    assert peak <= best["drive_bytes"] <= 1.1 * peak
