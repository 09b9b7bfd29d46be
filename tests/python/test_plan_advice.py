"""A plan's ranges against much longer runs, and its advice against its own table."""

import json
import math
import random
import re
import subprocess
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest

import embtier
from embtier import _c

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MIB = 2**20


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "profile.json").write_text("{}")
    defaults = {"dim": 256, "batch": 256, "threads": 1, "profile": tmp_path / "profile.json"}
    return lambda ids, **options: embtier.plan(ids, **defaults | options)


def zipf(count, keys, skew, seed=1):
    weights = np.arange(1.0, keys + 1) ** -skew
    return np.random.default_rng(seed).choice(keys, count, p=weights / weights.sum())


def points_of(result):
    return [point for points in result["policies"].values() for point in points]


def widest(result):
    return max(p["steady_hit_rate"]["high"] - p["steady_hit_rate"]["low"] for p in result["points"])


def assert_within_ranges(short, long):
    for point, truth in zip(points_of(short), points_of(long), strict=True):
        case = short["ids"], point["policy"], point["dram_bytes"]
        hits, speed = point["steady_hit_rate"], point["steady_ids_per_s"]
        assert hits["low"] <= truth["warm_hit_rate"] <= hits["high"], case
        # A cache that is not full yet has fewer of its rows outside the CPU's cache.
        slack = 2 if truth["warm_hit_rate"] > 0.95 else 1.05
        assert speed["low"] / slack <= truth["warm_ids_per_s"] <= speed["high"] * 1.05, case


@pytest.mark.parametrize(("keys", "skew"), [(5000, 0), (20_000, 0.7), (8000, 1), (30_000, 1.3)])
def test_the_steady_state_of_a_long_run_is_within_a_short_trace_s_range(plan, keys, skew):
    ids = zipf(400_000, keys, skew)
    options = {"dram": ["1MiB", "3MiB", "40MiB"], "table_rows": keys}
    long = plan(np.concatenate([np.arange(keys), ids]), **options)
    for count in 2000, 12_000:
        assert_within_ranges(plan(ids[:count], **options), long)


def test_the_range_holds_when_the_busiest_table_has_the_widest_rows(tmp_path):
    tables = {"wide": (1, 1024, 2000), "narrow": (2, 16, 20_000)}
    described = {name: {"columns": [c], "dim": d, "rows": n} for name, (c, d, n) in tables.items()}
    (tmp_path / "tables.json").write_text(json.dumps(described))
    (tmp_path / "profile.json").write_text("{}")
    ids = np.stack([zipf(100_000, rows, 0, rows) for _, _, rows in tables.values()], axis=1)

    def plan(count):
        np.save(tmp_path / "ids.npy", ids[:count])
        flags = "--trace ids.npy --tables tables.json --profile profile.json --batch 256 --json"
        command = [_c.installed_file("bin/tierbench"), "plan", "--dram=4MiB,8MiB", *flags.split()]
        return json.loads(subprocess.check_output(command, cwd=tmp_path))

    assert_within_ranges(plan(500), plan(len(ids)))


def real_ids(data, name):
    if name == "cloudphysics":
        return np.loadtxt(data / "cloudPhysicsIO.txt", np.int64)
    if name == "criteo":
        return pd.read_csv(data / "criteo_8k_train.tsv", sep="\t", header=None).iloc[:, 14:]
    lines = (data / "movietweetings_100k_ratings.dat").read_text().split()
    frame = pd.DataFrame([line.split("::") for line in lines]).astype(int)
    return frame.sort_values(3, kind="stable").iloc[:, :2]


@pytest.mark.parametrize("name", ["criteo", "movietweetings", "cloudphysics"])
def test_the_rest_of_a_real_trace_is_within_the_range_of_its_beginning(plan, data, name):
    ids, options = real_ids(data, name), {"dram": ["1MiB", "4MiB", "64MiB"], "policy": "lfu"}
    long = plan(ids, **options)
    for share in 16, 8, 4:
        short = plan(ids[: len(ids) // share], **options)
        for point, truth in zip(short["points"], long["points"], strict=True):
            hits = point["steady_hit_rate"]
            assert hits["low"] <= truth["warm_hit_rate"] <= hits["high"], share


@pytest.mark.parametrize("skew", [0.6, 1.1])
def test_the_true_size_is_in_the_range_and_the_trace_asked_for_narrows_it(plan, skew):
    keys, target = 20_000, 0.8
    ids = zipf(400_000, keys, skew)
    options = {"table_rows": keys, "policy": "lfu", "target_hit_rate": target}
    short = plan(ids[:8000], **options)
    sizes = short["recommendation"]["dram_range"]
    assert f"between {sizes['low'] / MIB:.1f} MiB and" in short["warnings"][-1]["message"]
    truth = plan(ids, **options, dram=[max(sizes["low"] - MIB, MIB), sizes["high"]])
    below, above = (point["warm_hit_rate"] for point in truth["points"])
    assert below < target <= above

    assert short["wanted_ids"] <= len(ids)
    assert widest(plan(ids[: short["wanted_ids"]], **options)) <= 0.55 * widest(short)


def test_a_trace_that_has_settled_gives_a_narrow_range(plan):
    result = plan(zipf(400_000, 3000, 0.9), dram=["1MiB", "2MiB"], policy="lfu")
    assert widest(result) < 0.03
    assert (result["wanted_ids"], result["warnings"]) == (None, [])


def draw_case(draw):
    keys = draw.choice([300, 5000, 100_000])
    ids = zipf(draw.choice([50, 2000, 8000]), keys, draw.choice([0, 0.9, 1.5]), draw.getrandbits(9))
    serve = draw.random() < 0.3
    return ids, {
        "table_rows": draw.choice([None, keys, 200_000_000]),
        "target_hit_rate": draw.choice([None, None, 0.3, 0.6, 0.9, 1]),
        "target_ids_per_s": draw.choice([None, None, None, 10**6, 5 * 10**6, 10**9]),
        "dram": draw.choice([None, None, ["1MiB"], ["8MiB", "1MiB", "1GiB"]]),
        "policy": draw.choice([None, "lfu", "lfu", "lru"]),
        "mode": "lookup" if serve else draw.choice(["lookup", "train"]),
        "serve": serve,
        "prices": draw.choice([None, {"machine": 0}, {"dram": 100}]),
    }


@pytest.mark.parametrize("seed", range(60))
def test_the_advice_follows_from_the_plan_s_own_table(plan, seed):
    ids, options = draw_case(random.Random(seed))
    result = plan(ids, **options)
    points, best = points_of(result), result["recommendation"]
    hit_rate, rate = options["target_hit_rate"] or 0, options["target_ids_per_s"] or 0
    words = " ".join([result["advice"], *(warning["message"] for warning in result["warnings"])])

    def reaches(point, end):
        fast = options["serve"] or point["steady_ids_per_s"][end] >= rate
        return fast and point["steady_hit_rate"][end] >= hit_rate

    for name in "table_rows", "target_hit_rate", "target_ids_per_s", "serve":
        assert not (options[name] and name in words), words
    assert options["dram"] or not re.search(r"larger sizes|\bdram\b", words), words
    for point in points:
        hits, speed = point["steady_hit_rate"], point["steady_ids_per_s"]
        assert 0 <= hits["low"] <= hits["high"] <= 1 and 0 < speed["low"] <= speed["high"]

    if best is None:
        for point in points:
            assert not reaches(point, "low")
            fast = options["serve"] or point["warm_ids_per_s"] >= rate
            assert not (fast and point["warm_hit_rate"] >= hit_rate)
        assert words.startswith("No size") != any(reaches(point, "high") for point in points)
        assert result["summary"].startswith("Buy nothing")
        return

    sure = [point for point in points if reaches(point, "low")]
    assert best["sure"] == reaches(best, "low") == bool(sure)
    assert ("may fall short" in result["summary"]) != best["sure"]
    base = result["profile"]["price_machine"]["value"]
    assert best["price"] == pytest.approx(best["machines"] * (base + best["cost"]))
    assert best["saving"] == pytest.approx(result["redis"]["price"] - best["price"])
    assert ("saves nothing" in result["summary"]) == (
        best["saving"] <= 0.01 * result["redis"]["price"]
    )
    if options["serve"] and best["sure"]:
        assert best["machines"] == max(math.ceil(rate / best["steady_ids_per_s"]["low"]), 1)
    if hit_rate or rate:
        for point in sure:
            assert best["price"] <= point["price"] + 0.01 * best["machines"] * best["cost"]
    else:
        # No other size may be more than a point better, even one that the trace could not fill.
        low = best["steady_hit_rate"]["low"]
        assert low >= max(point["steady_hit_rate"]["low"] for point in points) - 0.01
        assert low >= 0.99 or options["dram"] or not options["table_rows"]


def test_a_short_trace_does_not_get_a_huge_table_a_tiny_cache(plan):
    ids = zipf(20_000, 100_000, 1.4)
    assert plan(ids, table_rows=200_000_000)["recommendation"]["dram_rows"] > 100_000_000
    listed = plan(ids, table_rows=200_000_000, dram=["8MiB", "1GiB"])
    assert listed["recommendation"]["dram_bytes"] == 1024 * MIB


def test_with_no_target_a_trace_in_phases_still_gets_its_best_size(plan):
    ids = np.concatenate([np.tile(np.arange(3000), 8), np.arange(10_000, 16_000)])
    result = plan(ids, dram=["1MiB", "8MiB"], policy="lru")
    assert [point["steady_hit_rate"]["low"] for point in result["points"]] == [0, 0]
    assert result["recommendation"]["dram_bytes"] == 8 * MIB


@pytest.mark.parametrize("machine", [0, 1, 2000])
def test_no_other_cache_and_number_of_replicas_is_cheaper(plan, machine):
    ids = zipf(20_000, 50_000, 0.8)
    options = {"table_rows": 50_000, "policy": "lfu", "prices": {"machine": machine, "dram": 100}}
    options |= {"serve": True, "target_ids_per_s": 3_000_000}
    best = plan(ids, **options)["recommendation"]
    assert best["machines"] * best["steady_ids_per_s"]["low"] >= 3_000_000
    for point in plan(ids, **options, dram=[size * MIB for size in range(2, 64, 2)])["points"]:
        replicas = math.ceil(3_000_000 / point["steady_ids_per_s"]["low"])
        assert best["price"] <= 1.02 * replicas * (machine + point["cost"])


def test_a_slow_network_limits_a_replica(plan, tmp_path):
    (tmp_path / "profile.json").write_text('{"network_mb_per_s": 102.4}')
    result = plan(np.tile(np.arange(500), 40), serve=True, target_ids_per_s=950_000)
    assert result["recommendation"]["machines"] == result["redis"]["machines"] == 10


def test_redis_needs_as_many_machines_as_replicas_that_never_miss(plan):
    result = plan(np.tile(np.arange(500), 40), serve=True, target_ids_per_s=100_000_000)
    assert result["redis"]["machines"] == result["recommendation"]["machines"] > 10


def test_a_larger_cache_does_not_wear_the_drive_faster(plan):
    options = {"mode": "train", "table_rows": 10**8, "target_ids_per_s": 100_000, "policy": "lfu"}
    sizes = [2**shift * MIB for shift in (6, 12, 15, 17)]
    points = plan(zipf(20_000, 100_000, 1.2), dram=sizes, **options)["points"]
    wear = [point["tb_written_per_day"] for point in points]
    assert 0 < max(wear) < 1.02 * wear[0]


class Page(HTMLParser):
    """The tags and the text that a browser shows before anything is unfolded."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text().split("</style>")[1].split("<details>")[0])

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts += [data] * bool(data.strip())


def test_the_page_opens_with_the_summary_and_one_table(plan, tmp_path):
    prices = {"machine": 1000, "dram": 10, "ssd": 0.1}
    result = plan(
        zipf(20_000, 100_000, 1.2),
        table_rows=10**9,
        target_hit_rate=0.5,
        prices=prices,
        currency="<i>€",
        html=tmp_path / "plan.html",
    )
    page, best = Page(tmp_path / "plan.html"), result["recommendation"]
    assert (page.tags[0], page.texts[0]) == ("h1", result["summary"])
    assert (
        f"about {best['price']:,.0f} <i>€: that saves {best['saving']:,.0f} <i>€" in page.texts[0]
    )
    assert page.tags.count("table") == 1 and "i" not in page.tags
    assert not re.search(r"[a-z]_[a-z]", " ".join(page.texts))


@pytest.mark.parametrize(
    ("ids", "rows", "doubt"),
    [
        (zipf(12_000, 20_000, 1), 20_000, None),
        (zipf(12_000, 100, 1), None, None),
        (zipf(12_000, 20_000, 1), None, "size was not given"),
        (np.sort(zipf(12_000, 20_000, 1)), 20_000, "seems to be sorted"),
        (np.random.default_rng(1).permutation(12_000), 20_000, "hardly ever come twice"),
    ],
)
def test_the_summary_names_what_would_make_the_plan_wrong(plan, ids, rows, doubt):
    result = plan(ids, dim=64, table_rows=rows, policy="lfu")
    assert doubt in result["summary"] if doubt else "; but" not in result["summary"]
    assert not re.search(r"between ([\d,]+) and \1 USD", str(result["warnings"]))


def test_a_cache_of_a_few_pages_for_each_table_gets_a_warning(plan):
    ids = {name: zipf(2000, 100, 1) for name in "abcd"}
    for dram, dim, kinds in (1, 16, ["crowded"]), (2, 16, []), (2, 1024, ["crowded"]):
        result = plan(ids, tables={name: {} for name in ids}, dram=dram * MIB, dim=dim)
        assert [warning["kind"] for warning in result["warnings"]] == kinds
