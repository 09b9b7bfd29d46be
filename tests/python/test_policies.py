"""The policies' hit rates, against libcachesim and against the best fixed choice of rows."""

import hit_rates
import pytest


@pytest.mark.parametrize("number", range(3), ids=["criteo", "movietweetings", "cloudphysics"])
def test_real_traces(data, tmp_path, number):
    trace = hit_rates.Trace(*list(hit_rates.real_traces(data).items())[number])
    for share in (0.02, 0.1):
        rates = hit_rates.compare(trace, share, tmp_path)
        assert abs(rates["embtier lru"] - rates["LRU"]) < 1, rates
        assert hit_rates.lead(rates) > -1, rates


def test_zipf(tmp_path):
    trace = hit_rates.Trace("", hit_rates.zipf_ids(1.05, 30_000, 300_000))
    rates = hit_rates.compare(trace, 0.1, tmp_path)
    assert abs(rates["embtier lru"] - rates["LRU"]) < 1, rates
    assert hit_rates.lead(rates) > -1 and rates["embtier lfu"] > rates["LRU"] + 3, rates


def test_the_default_is_near_the_best_fixed_rows_also_after_they_move(tmp_path):
    behind = dict(hit_rates.after_a_move(1.05, 30_000, tmp_path))
    assert behind[0] < 3 < behind[10] and behind[80] < 3, behind
