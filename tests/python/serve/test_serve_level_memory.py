"""A follower whose tables are replaced again and again."""

import re
from pathlib import Path

import pytest
from served import row, until

import embtier

TABLES = 200


def private_bytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", status)[1])


def test_a_follower_keeps_no_table_that_was_replaced(serve, path):
    server = serve(path, "--follow", "--dram", "1MiB")
    line, sizes = server.line(), []
    with embtier.open(path) as store:
        for version in range(16):
            for number in range(TABLES):
                if version:
                    store.drop_table(f"t{number}")
                store.create_table(f"t{number}", dim=1)
            store["t0"].upsert([1], [[version]])
            store.commit()
            reply = b"$4\r\n" + row(version) + b"\r\n"
            until(lambda reply=reply: line("GET", "t0:1") == reply)
            assert server.get("/metrics")[0] == 200  # It opens every table.
            sizes.append(private_bytes(server))
    if re.search("lib[at]san", Path(f"/proc/{server.process.pid}/maps").read_text()):
        pytest.skip("a sanitizer's own records grow with the run")
    # A table takes over 3,000 bytes. The allocator settles during the first rounds.
    assert sizes[-1] - sizes[5] < 10 * TABLES * 500, sizes
