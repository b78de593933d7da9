import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxobj as jo
from jaxobj import plot
from tests.compare import assert_close

matplotlib.use("agg")
AWKWARD = r"_cost in $ \frac or $"


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def legend(ax):
    ax.figure.canvas.draw()
    assert ax.get_xlabel() and ax.get_ylabel()
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_losses():
    left, right = plot.losses({AWKWARD: jo.squared_error}, 1.0)
    x = left.lines[0].get_xdata()
    assert_close((left.lines[0].get_ydata(), right.lines[0].get_ydata()), ((x - 1) ** 2, 2 * (x - 1)))
    assert legend(left) == [AWKWARD]
    axes = plt.subplots(1, 2)[1]
    assert plot.losses([jo.huber, jo.log_cosh], ax=axes) is axes and legend(axes[0]) == ["huber", "log_cosh"]


def test_history():
    ax = plt.gca()
    assert plot.history({AWKWARD: [3, 2, 1], "long": np.arange(30000)}, ax=ax) is ax
    assert legend(ax) == [AWKWARD, "long"] and ax.lines[0].get_ydata().tolist() == [3, 2, 1]
    assert_close(ax.lines[1].get_ydata(), np.arange(300) * 100 + 49.5)


def test_path():
    ax = plot.path([1, 0.1], [[0, 1], [2, 3]], names=["late", AWKWARD])
    assert legend(ax) == [AWKWARD, "late"] and ax.lines[0].get_xydata().tolist() == [[0.1, 3], [1, 1]]
    assert len(legend(plot.path([1, 0.1], np.ones((2, 30))))) == 10
    path = jo.Path(np.array([1, 0.1]), {"w": np.array([[1.0, 0], [2, -3]]), "b": np.full(2, 9.0)}, *[np.zeros(2)] * 3)
    assert legend(plot.path(path)) == ["w[1]", "w[0]"] and legend(plot.path(path, names="ab")) == ["b", "a"]


def test_reliability():
    ax = plot.reliability(np.log([[0.9, 0.1]] * 2), [0, 1])
    assert_close(ax.lines[1].get_xydata(), np.array([[0.9, 0.5]]))
    assert "0.400" in legend(ax)[1]


def test_prediction():
    split = jo.regression_uncertainty([[3, 3], [-3, -3]], np.log(4))
    ax = plot.prediction([1, 0], [0, 0], split, data=([0], [0]))
    tops = [band.get_paths()[0].vertices[:, 1].max() for band in ax.collections[1:3]]
    assert_close(tops, [1.959964 * 4, 1.959964 * 5])
    assert len(legend(ax)) == 4


def test_misuse_raises():
    for call, message in [
        (lambda: plot.losses(jo.huber, ax=plt.gca()), "pair of axes"),
        (lambda: plot.path([1, 0], np.ones((2, 2))), "log axis"),
        (lambda: plot.path([1, 2], np.ones((3, 2))), "row per strength"),
        (lambda: plot.prediction([0, 1], np.ones((3, 2)), jo.regression_uncertainty(np.ones((3, 2)), 0)), "means.mean"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
