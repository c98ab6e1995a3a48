"""A large array is worked on in blocks, and in place. Nothing of that may show."""

import io
from dataclasses import dataclass

import numpy as np
import pytest

from fedext.core.arrays import BLOCK_SIZE, blocks
from fedext.strategies import Adagrad, Adam, AsyPFL, FedAsync, FedBuff, FedCompass, FedOpt, Momentum, Yogi
from tests.helpers import arrays_of, client, play

SIZE = 3 * (BLOCK_SIZE + 2)
VALUES = np.random.default_rng(0).normal(size=SIZE)
LAYOUTS = {
    "flat": lambda values: values,
    "long rows": lambda values: values.reshape(1, 3, -1),
    "column by column": lambda values: np.asfortranarray(values.reshape(-1, 6)),
}
STRATEGIES = {
    "fedbuff": lambda: FedBuff(3, normalize="weights", server_lr=0.7),
    "fedasync": FedAsync,
    "momentum": lambda: FedOpt(Momentum()),
    "adagrad": lambda: FedOpt(Adagrad()),
    "adam": lambda: FedBuff(2, server_optimizer=Adam(bias_correction=True)),
    "yogi": lambda: FedCompass(server_optimizer=Yogi()),
    "asypfl": lambda: AsyPFL(personal_lambda=None),
}


def train(call):
    arrays = {name: a - a * a / (9 + call.node) for name, a in call.arrays.items()}
    steps = call.config["local-steps"]
    return call.reply(arrays, num_examples=3 + call.node, local_steps=steps, compute_seconds=1.0)


def trained(strategy, model, **options):
    return play(strategy, [1, 2.3], client(train), model, **{"num_rounds": 4} | options)


@pytest.mark.parametrize("shape", [(), (0, 5), (SIZE,), (7, SIZE // 5), (2, 1, SIZE), (SIZE, 1)])
def test_blocks_are_small_and_cover_an_array_in_order(shape):
    array = np.arange(np.prod(shape)).reshape(shape)
    parts = [array[block].ravel() for block in blocks(shape)]
    assert max(map(len, parts)) <= BLOCK_SIZE
    np.testing.assert_array_equal(np.concatenate(parts), array.ravel())


@pytest.mark.parametrize("make", STRATEGIES.values(), ids=STRATEGIES)
@pytest.mark.parametrize(("layout", "dtype"), list(zip(LAYOUTS, ["float32", "float16", "float64"], strict=True)))
def test_one_large_array_gets_the_bits_of_many_small_ones(make, layout, dtype):
    values = VALUES.astype(dtype)
    small = trained(make(), {f"w{i}": part for i, part in enumerate(np.split(values, 6))}).arrays
    expected = io.BytesIO()
    np.save(expected, np.concatenate(list(small.values())).reshape(LAYOUTS[layout](values).shape))
    assert trained(make(), {"w": LAYOUTS[layout](values)}).result.arrays["w"].data == expected.getvalue()


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_large_sums_and_moments_are_resumed(tmp_path, layout):
    model, make = {"w": layout(VALUES)}, STRATEGIES["adam"]
    assert trained(make(), model, max_seconds=2.5, out=tmp_path).result.unapplied == 1
    np.testing.assert_array_equal(trained(make(), model, out=tmp_path, resume=True).w, trained(make(), model).w)


def test_a_large_update_is_clipped_as_a_whole():
    played = play(FedBuff(1, max_update_norm=2), [1], client(), {"w": np.zeros(SIZE)}, num_rounds=1)
    np.testing.assert_allclose(played.w, 2 / np.sqrt(SIZE))


def test_a_bad_value_in_the_last_block_is_found():
    app = client(lambda call: np.append(call.w[1:], np.nan if call.node == 0 else 0))
    played = play(FedAsync(), [1, 1.5], app, {"w": VALUES}, num_rounds=1)
    assert played.of("reject", "node") == [0]


def test_an_optimiser_of_ones_own_sees_whole_arrays():
    @dataclass(frozen=True)
    class Normalised(Momentum):
        def step(self, model, gradient, moments):
            return super().step(model, {name: g / np.linalg.norm(g) for name, g in gradient.items()}, moments)

    played = play(FedOpt(Normalised()), [1], client(), {"w": np.zeros(SIZE)}, num_rounds=1)
    np.testing.assert_allclose(played.w, 1 / np.sqrt(SIZE))


def test_replies_stay_whole_for_an_override_and_for_whoever_sent_them():
    class Reading(FedAsync):
        def aggregate_train(self, server_round, replies):
            answer = super().aggregate_train(server_round, replies)
            kept.extend(replies)
            return answer

    kept = []
    play(Reading(), [1], num_rounds=1)
    play(FedAsync(), [1], client(lambda call: kept.append(call.reply(7.0)) or kept[-1]), num_rounds=1)
    assert [arrays_of(reply.content["arrays"])["w"].item() for reply in kept] == [1, 7]
