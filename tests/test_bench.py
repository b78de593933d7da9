"""The benchmark's peers compute what we do, and it refuses to time ones that do not."""

import jax
import numpy as np
import pytest

from bench import peers
from bench.timing import OURS, Contender, race
from tests.compare import assert_close


@pytest.mark.parametrize("entry", peers.ALL.values(), ids=peers.ALL.keys())
def test_peers_agree(entry):
    data = entry.data(np.random.default_rng(0), (6, 5))
    ours, theirs = jax.jit(lambda *data: (entry.ours(*data), entry.peer(*data)))(*data)
    assert_close(ours, theirs, 1e-4)


def test_disagreement_stops_a_race():
    with pytest.raises(AssertionError, match="differs"):
        race("suite", "case", {OURS: Contender(lambda: 1.0), "peer": Contender(lambda: 1.1)})
