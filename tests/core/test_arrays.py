import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord
from hypothesis import given
from hypothesis.extra import numpy as numpy_strategies

from fedext.core.arrays import Layout, narrow
from fedext.wire import records


def test_statistics_and_counters_are_found_by_name_and_dtype():
    names = ["bn.weight", "bn.running_mean", "bn.running_var", "bn/moving_variance:0", "batch_stats/bn/var"]
    model = {name: np.ones(2) for name in names} | {"count": np.array(3), "mask": np.array([0, -np.inf])}
    layout = Layout.of(model)
    assert layout.statistics == set(names[1:])
    assert layout.carried == {"count", "mask"}


def test_batch_norm_is_found_among_numbered_arrays():
    net = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1))
    layout = Layout.of({str(i): tensor.numpy() for i, tensor in enumerate(net.state_dict().values())})
    assert (layout.statistics, layout.carried) == ({"4", "5"}, {"6"})


def test_statistics_can_be_named_or_numbered():
    model = {name: np.ones(1) for name in "abc"}
    assert Layout.of(model, ["a", 2]).statistics == {"a", "c"}
    with pytest.raises(ValueError, match="statistics names 3"):
        Layout.of(model, [3])


def test_a_step_too_large_for_half_precision_stays_finite():
    assert narrow(np.array([1e6, -1e6, 1.5]), np.dtype("float16")).tolist() == [65504, -65504, 1.5]


@given(numpy_strategies.arrays(numpy_strategies.scalar_dtypes(), numpy_strategies.array_shapes(min_dims=0, min_side=0)))
def test_conversions_agree_with_flower(array):
    assert records.encode({"a": array})["a"] == Array(array)
    for variant in (array, array.T):
        decoded = records.decode(ArrayRecord({"a": Array(variant)}))["a"]
        np.testing.assert_array_equal(decoded, Array(variant).numpy(), strict=True)
        np.testing.assert_array_equal(records.encode({"a": variant})["a"].numpy(), variant, strict=True)
        assert not decoded.flags.writeable


@pytest.mark.parametrize(
    "model",
    [
        {"0": np.ones(2), "1": np.ones(2), "2": np.array(1.0)},
        {"0": np.ones(2), "1": np.ones(3), "2": np.array(1)},
        {"0": np.ones(2), "1": np.ones(2), "step": np.array(1)},
    ],
    ids=["no counter", "unequal shapes", "a name among the numbers"],
)
def test_numbered_arrays_that_only_resemble_batch_norm_are_weights(model):
    assert not Layout.of(model).statistics


def test_positions_of_statistics_count_from_zero():
    assert Layout.of({"a": np.ones(1), "b": np.ones(1)}, [0]).statistics == {"a"}


@pytest.mark.parametrize("entry", ["b", -1, ["a"]], ids=str)
def test_a_statistic_that_is_no_name_or_position_in_the_model_is_refused(entry):
    with pytest.raises(ValueError, match="which the model lacks"):
        Layout.of({"a": np.ones(1)}, [entry])


VECTORS = {"0": [0.0, 0], "1": [1.0, 1], "+": [0.0, 2], "-": [-1.0, 2], "K": [[1.0, 2]]}


@pytest.mark.parametrize(
    ("arrays", "statistics"),
    [
        pytest.param("K01001K0", {4, 5}, id="after a bias"),
        pytest.param("K1001K1001", {3, 4, 8, 9}, id="two layers"),
        pytest.param("K001K", {2, 3}, id="without a scale"),
        pytest.param("K101K", {2, 3}, id="without an offset"),
        pytest.param("K10010K", {3, 4}, id="before a PReLU"),
        pytest.param("K10K10K0101", {7, 8, 9, 10}, id="all statistics last"),
        pytest.param("K-+--+K", {4, 5}, id="trained"),
        pytest.param("K+-++K", {3, 4}, id="trained, after a ReLU"),
        pytest.param("K--+K", {2, 3}, id="trained, without a scale"),
        pytest.param("K010K01010K", set(), id="layer norms"),
        pytest.param("K-+-K-+-+-K", set(), id="trained layer norms"),
        pytest.param("K111K+++K", set(), id="RMS norms"),
        pytest.param("K+K+", set(), id="positive biases"),
    ],
)
def test_batch_norm_is_found_in_a_list_without_counters(arrays, statistics):
    layout = Layout.of({str(position): np.array(VECTORS[sort]) for position, sort in enumerate(arrays)})
    assert layout.statistics == set(map(str, statistics))
    assert not layout.variances, "a guess must not keep a weight from turning negative"
