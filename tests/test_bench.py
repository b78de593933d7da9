"""The benchmark's peers compute what we do, and it refuses to time ones that do not."""

import jax
import numpy as np
import pytest

from bench import peers
from bench.timing import OURS, Contender, race
from tests.compare import assert_close


@pytest.mark.parametrize("name", peers.ALL)
def test_peers_agree(name):
    entry, rivals = peers.ALL[name], peers.rivals(name).values()
    data = entry.data(np.random.default_rng(0), (6, 5))
    ours, *theirs = jax.jit(lambda *data: [loss(*data) for loss in (entry.ours, *rivals)])(*data)
    assert_close([ours] * len(theirs), theirs, 1e-4)


def test_disagreement_stops_a_race():
    with pytest.raises(AssertionError, match="differs"):
        race("suite", "case", {OURS: Contender(lambda: 1.0), "peer": Contender(lambda: 1.1)})
