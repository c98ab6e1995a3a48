import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import make_blobs
from sklearn.svm import LinearSVC
from torch import nn
from torch.utils.data import TensorDataset

from fedext.clients import TorchClient
from fedext.core.errors import SettingError
from fedext.strategies.timelyfl import find_layers
from fedext.tasks.data import REGRESSION
from fedext.tasks.models import MODELS, loss_of, model_builder

MNIST, CIFAR, MFCC = (1, 28, 28), (3, 32, 32), (1, 40, 98)


@pytest.mark.parametrize(
    ("name", "shape", "classes", "parameters"),
    [
        ("linear", MNIST, 10, 7850),
        ("mlp", MNIST, 10, 199_210),
        ("mlp", (1, 8, 8), 10, 4810),
        ("cnn", MNIST, 10, 61_706),
        ("fedavg-cnn", MNIST, 10, 1_663_370),
        ("fedopt-cnn", MNIST, 62, 320 + 18_496 + 1_179_776 + 7998),
        ("resnet20", CIFAR, 10, 269_722),
        ("resnet18-gn", CIFAR, 1000, 11_689_512),
        ("torchvision:mobilenet_v3_small", MNIST, 1000, 2_542_856),
        ("vgg11", CIFAR, 10, 9_231_114),
        # PyTorch's LSTM has two biases for each of its four gates.
        ("lstm", (80,), 90, 90 * 8 + 4 * 256 * (8 + 256 + 2) + 4 * 256 * (256 + 256 + 2) + 257 * 90),
    ],
)
def test_models_have_their_published_sizes(name, shape, classes, parameters):
    assert sum(p.numel() for p in model_builder(name, shape, classes)().parameters()) == parameters


@pytest.mark.parametrize("name", [*MODELS, "torchvision:resnet18"])
@pytest.mark.parametrize("shape", [(1, 8, 8), CIFAR, MFCC])
def test_every_model_runs_its_layers_in_the_order_that_timelyfl_assumes(name, shape):
    inputs = torch.zeros(2, 80, dtype=torch.long) if name == "lstm" else torch.zeros(2, *shape)
    model, called = pickle.loads(pickle.dumps(model_builder(name, inputs.shape[1:], 7, inputs.dtype)))(), []
    for prefix, module in model.named_modules():
        if list(module.parameters(recurse=False)):
            module.register_forward_hook(lambda *_, prefix=prefix: called.append(prefix))
    assert model(inputs).shape == ((2, 7, 80) if name == "lstm" else (2, 7))
    assert called == [layer[0].rpartition(".")[0] for layer in find_layers(model.state_dict())]


@given(st.sampled_from(["cnn", "fedavg-cnn", "fedopt-cnn"]), st.integers(1, 3), st.integers(1, 14), st.integers(1, 30))
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_a_cnn_is_refused_just_where_it_would_fail(name, channels, height, width):
    shape = (channels, height, width)
    try:
        MODELS[name](shape, 2)(torch.zeros(1, *shape))
    except RuntimeError:
        with pytest.raises(SettingError, match="does not fit"):
            model_builder(name, shape, 2)
    else:
        model_builder(name, shape, 2)


def test_the_lstm_never_sees_a_later_character():
    model, text = model_builder("lstm", (6,), 5)(), torch.tensor([[0, 1, 2, 3, 4, 0], [0, 1, 2, 0, 0, 0]])
    scores = model(text)
    assert torch.allclose(scores[0, :, :3], scores[1, :, :3], atol=1e-6)
    assert not torch.allclose(scores[0, :, 3], scores[1, :, 3], atol=1e-6)


def test_the_svm_starts_at_zero_and_ends_where_liblinear_does():
    x, y = make_blobs(90, centers=3, cluster_std=3, random_state=0)
    model, loss, decay = model_builder("svm", (2,), 3)(), loss_of("svm", 3), 0.1
    inputs, targets = torch.tensor(x).float(), torch.tensor(y)
    assert loss(model(inputs), targets) == 3 / 2
    optimizer = torch.optim.SGD(model.parameters(), lr=0.04, weight_decay=decay)
    for _ in range(1500):
        optimizer.zero_grad()
        loss(model(inputs), targets).backward()
        optimizer.step()
    # It minimises |w|^2 / 2 + C * sum(hinge^2), which is ours divided by the decay.
    expected = LinearSVC(C=1 / (2 * decay * len(x)), tol=1e-8).fit(x, y)
    np.testing.assert_allclose(model[1].weight.detach(), expected.coef_, atol=1e-3)
    np.testing.assert_allclose(model[1].bias.detach(), expected.intercept_, atol=1e-3)


def test_a_regression_has_the_mean_squared_error_and_classes_have_the_default():
    assert loss_of("mlp", REGRESSION)(torch.tensor([[1.0], [2.0]]), torch.tensor([[0.0], [5.0]])) == (1 + 9) / 2
    assert loss_of("mlp", 2) is None


@pytest.mark.parametrize(
    ("name", "classes", "targets"), [("svm", 3, torch.arange(9) % 3), ("mlp", REGRESSION, torch.ones(9, 1))]
)
def test_those_losses_can_be_stacked_and_sent_to_workers(name, classes, targets):
    loss, data = pickle.loads(pickle.dumps(loss_of(name, classes))), TensorDataset(torch.randn(9, 4), targets)
    assert TorchClient(model_builder(name, (4,), classes), [data], loss=loss, device="cpu").stacker() is not None


class Bigram(nn.Embedding):
    def __init__(self, shape, classes):
        super().__init__(classes, classes)

    def forward(self, tokens):
        return super().forward(tokens).mT


@pytest.mark.parametrize("dtype", [None, torch.long])
def test_a_users_model_may_take_tokens(dtype):
    assert type(model_builder(f"{__name__}:Bigram", (80,), 5, dtype)()) is Bigram


@pytest.mark.parametrize(
    ("name", "shape", "classes", "dtype", "message"),
    [
        ("cnn", (60,), 10, torch.float32, "Choose from linear, svm, mlp, module:function"),
        ("lstm", (60,), 10, torch.float32, "Choose from linear, svm, mlp, module:function"),
        ("mlp", (80,), 10, torch.long, "tokens of shape .80,.. Choose from lstm, module:function"),
        ("svm", (60,), REGRESSION, None, "regression .* Choose from linear, mlp, module:function"),
        ("torchvision:resnet18", (60,), 10, None, "does not fit"),
        ("torchvision:ResNet-18", CIFAR, 10, None, "nearest is torchvision:resnet18"),
        ("torchvision:squeezenet1_0", (1, 8, 8), 10, None, r"no model for inputs of shape \(1, 8, 8\)"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_in_one_line(name, shape, classes, dtype, message):
    with pytest.raises(SettingError, match=rf"^[^\n]*{message}[^\n]*$"):
        model_builder(name, shape, classes, dtype)
