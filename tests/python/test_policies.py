"""The policies' hit rates, against libcachesim and against the best fixed choice of rows."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest


@pytest.fixture(scope="module")
def apart():
    """Run a check in another process, since importing libcachesim breaks torch.jit.trace."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda check, *arguments: pool.submit(check, *arguments).result()


def check_a_real_trace(data, folder, number):
    import hit_rates

    trace = hit_rates.Trace(*list(hit_rates.real_traces(data).items())[number])
    for share in (0.02, 0.1):
        rates = hit_rates.compare(trace, share, folder)
        assert abs(rates["embtier lru"] - rates["LRU"]) < 1, rates
        assert hit_rates.lead(rates) > -1, rates


def check_zipf(folder):
    import hit_rates

    trace = hit_rates.Trace("", hit_rates.zipf_ids(1.05, 30_000, 300_000))
    rates = hit_rates.compare(trace, 0.1, folder)
    assert abs(rates["embtier lru"] - rates["LRU"]) < 1, rates
    assert hit_rates.lead(rates) > -1 and rates["embtier lfu"] > rates["LRU"] + 3, rates


def check_a_move(folder):
    import hit_rates

    behind = dict(hit_rates.after_a_move(1.05, 30_000, folder))
    assert behind[0] < 3 < behind[10] and behind[20] < 6.5 and behind[80] < 3, behind


@pytest.mark.parametrize("number", range(3), ids=["criteo", "movietweetings", "cloudphysics"])
def test_real_traces(apart, data, tmp_path, number):
    apart(check_a_real_trace, data, tmp_path, number)


def test_zipf(apart, tmp_path):
    apart(check_zipf, tmp_path)


def test_the_default_is_near_the_best_fixed_rows_also_after_they_move(apart, tmp_path):
    apart(check_a_move, tmp_path)
