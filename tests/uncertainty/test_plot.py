from types import SimpleNamespace

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from statsmodels.stats.proportion import proportion_confint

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


@pytest.mark.parametrize("scale", [None, 1e-25, 1e25])
def test_reliability_shows_wilsons_interval_at_the_effective_size(scale):
    logits, labels = np.log([[0.6, 0.4]] * 4 + [[0.95, 0.05]] * 3 + [[np.nan] * 2]), [0, 0, 1, 1, 0, 0, 0, 0]
    weight = None if scale is None else scale * np.array([3, 1, 1, 1, 2, 2, 2, 9])
    ax = plot.reliability(logits, labels, mask=np.arange(8) < 7, weight=weight, level=0.9)
    expected = proportion_confint([2, 3], [4 if scale is None else 6**2 / 12, 3], 0.1, "wilson")
    assert_close(np.array(ax.collections[1].get_segments())[..., 1], np.transpose(expected))
    assert legend(ax)[2] == "90% interval"


def test_prediction_with_bounds():
    ax = plot.prediction([1, 0], [2, 1], bounds=([1, 0], [5, 3]))
    assert set(map(tuple, ax.collections[0].get_paths()[0].vertices)) == {(0, 0), (1, 1), (0, 3), (1, 5)}
    assert legend(ax) == ["mean", "interval"]
    split = jo.regression_uncertainty([[3, 3], [-3, -3]], 0.0)
    ax = plot.prediction([1, 0], [0, 0], split, bounds={AWKWARD: (0, np.inf), "wide": (-20, [30, 1])}, level=0.995)
    assert legend(ax) == ["mean", "aleatoric, 99.5%", "with epistemic", AWKWARD, "wide"]
    assert 30 < ax.get_ylim()[1] < 40 < ax.collections[3].get_paths()[0].vertices[:, 1].max()


def test_cross_validation():
    curve = dict(strengths=[1, 0.1, 0.01, 0.001], mean=[5, 3, 2.5, np.nan], standard_error=[np.nan, 0.5, 1, np.nan])
    ax = plot.cross_validation(SimpleNamespace(**curve, best=0.01, one_se=np.float32(0.1)))
    assert legend(ax) == ["mean ± standard error", "best, 0.01", "one_se, 0.1", "no result"]
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), [np.nan, 2.5, 3, 5])
    assert np.array(ax.collections[0].get_segments())[..., 1].tolist() == [[1.5, 3.5], [2.5, 3.5]]
    assert_close([line.get_xdata()[0] for line in ax.lines[1:]], [0.01, 0.1, 0.001])
    assert ax.get_xscale() == "log" and ax.get_xlim()[0] < 0.001 and ax.get_ylim()[0] > 1
    ax = plot.cross_validation(SimpleNamespace(**curve | {"strengths": [1, 0.1, 0, 2]}, best=0, one_se=np.nan))
    assert legend(ax)[1:] == ["best, 0", "no result"] and ax.get_xlim()[0] <= 0


def rows(ax):
    ax.figure.canvas.draw()
    return [label.get_text() for label in ax.get_yticklabels()]


ESTIMATES = SimpleNamespace(
    params={"b": np.array(5.0), "fixed": np.ones(3), "w": np.array([1.0, -2.0])},
    standard_errors={"b": np.array(np.inf), "fixed": np.zeros(3), "w": np.array([0.5, 1.0])},
)


def test_coefficients():
    ax = plot.coefficients(ESTIMATES, level=0.9)
    assert rows(ax) == ["b", "w[0]", "w[1]"] and "90%" in ax.get_xlabel()
    assert ax.lines[1].get_xdata().tolist() == [5, 1, -2] and ax.lines[2].get_linestyle() == ":"
    ends = np.array(ax.collections[0].get_segments())[..., 0]
    assert_close(ends, np.array([[1], [-2]]) + 1.644854 * np.array([[-0.5, 0.5], [-1, 1]]))
    ax = plot.coefficients(ESTIMATES, names=[AWKWARD, "age"])
    assert rows(ax) == [AWKWARD, "age"] and ax.lines[1].get_xdata().tolist() == [1, -2]
    layers = {"b": np.full(2, 9.0), "w": np.array([[1.0, 2.0]])}
    ax = plot.coefficients(SimpleNamespace(params=layers, standard_errors=layers), names="xy")
    assert ax.lines[1].get_xdata().tolist() == [1, 2]
    assert rows(plot.coefficients(ESTIMATES, names="abc")) == list("abc")
    ax = plot.coefficients(SimpleNamespace(params=np.arange(100.0), standard_errors=np.ones(100)))
    assert ax.lines[1].get_xdata().tolist() == list(range(40, 100)) and "60 of 100" in ax.get_ylabel()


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
        (lambda: plot.prediction([0, 1], [0, 1], ([0, 0], [2, 2])), "bounds="),
        (lambda: plot.prediction([0, 1], [0, 1], bounds=([2, 2], [0, 0])), "above its upper"),
        (lambda: plot.prediction([0, 1], [0, 1], bounds=np.eye(2)), "a tuple"),
        (lambda: plot.coefficients(ESTIMATES, names="four"), "only the weights"),
        (lambda: plot.coefficients(ESTIMATES, level=95), "0.95"),
        (lambda: plot.coefficients(ESTIMATES.params), "jo.covariance"),
        (lambda: plot.cross_validation(ESTIMATES), "jo.cross_validate"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
