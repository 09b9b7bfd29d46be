"""The comparison with TFRA runs, and notices a wrong result.

Importing TFRA breaks Keras 3's initializers, so this cannot share a process with keras_api/.
"""

import runpy
from pathlib import Path

import pytest

import embtier

pytest.importorskip("tensorflow_recommenders_addons")
bench = runpy.run_path(Path(__file__).parents[3] / "bench/keras/tfra_train.py")


def test_both_sides_train_the_same_rows_and_a_difference_is_noticed():
    with embtier.open(None) as store:
        ours, peer = bench["Ours"](store), bench["Peer"](2000, "legacy")
        match = bench["Match"](ours, peer, 2000, steps=1)
        for length in bench["BAG_LENGTHS"]:
            run = match.run(length, rounds=1)
            assert run["ratio"] == pytest.approx(run["peer_ms"] / run["embtier_ms"])
        match.check_rows()
        ours.table.remove(match.keys[:1])
        with pytest.raises(SystemExit, match="trained rows differ"):
            match.check_rows()
