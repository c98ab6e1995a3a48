import math
from itertools import islice

import numpy as np
import pytest

from fedext import Fleet
from fedext.fleet import Availability, Device, Slowdown, Variation


def conditions(device, tasks=20_000):
    return [device.conditions(seed=0, index=0, task=task, start=0) for task in range(tasks)]


def test_phones_have_the_published_spread_of_speeds():
    ms = np.array([device.seconds_per_step for device in Fleet.phones(5000)]) * 1000 / 3
    assert 15 <= ms.min() < 15.1
    assert 198 < ms.max() <= 199
    assert np.median(ms) == pytest.approx(math.sqrt(15 * 199), rel=0.05)


def test_a_phones_disturbance_and_bandwidth():
    phone = Fleet.phones(1)[0]
    drawn = conditions(phone)
    factors = np.array([c.seconds_per_step for c in drawn]) / phone.seconds_per_step
    assert np.isclose(factors, 1).mean() == pytest.approx(0.5, abs=0.01)
    assert np.isclose(factors, 1.3).mean() == pytest.approx(0.159, abs=0.01)
    assert factors.mean() == pytest.approx(1.0947, abs=0.003)
    kbps = np.array([c.up_mbps for c in drawn]) * 1e6 / 1024
    assert (kbps.min(), kbps.max()) == pytest.approx((1000, 200_000))
    assert np.percentile(np.log(kbps), [50, 84.13]) == pytest.approx([8.78, 8.78 + 1.16], abs=0.04)


@pytest.mark.parametrize(
    ("spread", "mean", "sd"),
    # With a floor at 0.1, an exponential has mean 0.1 + exp(-0.1) and second moment 0.01 + 2.2 * exp(-0.1).
    [("equal", 1, 0), ("normal", 1, 0.3), ("exponential", 1.00484, 0.99546)],
)
def test_silos(spread, mean, sd):
    fleet = Fleet.silos(20_000, spread=spread)
    factors = np.array([device.seconds_per_step for device in fleet]) / 0.15
    assert (factors.mean(), factors.std()) == pytest.approx((mean, sd), abs=0.03)
    assert factors.min() >= 0.1 - 1e-12
    noise = [c.seconds_per_step / fleet[0].seconds_per_step for c in conditions(fleet[0], 2000)]
    assert np.std(noise) == pytest.approx(0.05, abs=0.003)


@pytest.mark.parametrize("fleet", [Fleet.equal(1), Fleet.phones(1), Fleet.silos(1)], ids=repr)
def test_presets_scale_with_the_batch_size(fleet):
    usual = fleet[0].usual_conditions()
    assert usual.compute_seconds(1, 64) == pytest.approx(4 * usual.compute_seconds(1, 16))


def test_a_larger_fleet_keeps_the_devices_of_a_smaller_one():
    assert Fleet.phones(20, seed=3).devices[:5] == Fleet.phones(5, seed=3).devices != Fleet.phones(5, seed=4).devices


@pytest.mark.parametrize(
    ("availability", "changes"),
    [
        (Availability([(50, math.inf)]), [50]),
        (Availability([(5, 8), (0, 2), (2, 3), (4, 4), (6, 7)]), [0, 3, 5, 8]),
        (Availability([(1, 4)], period=10), [1, 4, 11, 14, 21, 24]),
        (Availability([(0, 2), (7, 10)], period=10), [0, 2, 7, 12, 17, 22]),
        (Availability([(0, 10)], period=10), [0]),
        (Availability([], period=10), []),
    ],
)
def test_windows_are_merged_and_repeated(availability, changes):
    assert list(islice(availability.changes(), 6)) == changes


def test_churn_has_the_mean_spells_asked_for():
    cycles = [device.availability for device in Fleet.equal(300).with_churn(90, 30)]
    assert np.mean([end - start for cycle in cycles for start, end in cycle.windows]) == pytest.approx(90, rel=0.05)
    assert np.mean([cycle.windows[0][0] == 0 for cycle in cycles]) == pytest.approx(0.75, abs=0.08)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Fleet.scripted([]), "at least one device"),
        (lambda: Fleet.scripted([0]), "seconds_per_step"),
        (lambda: Fleet.scripted([[]]), "seconds_per_step"),
        (lambda: Fleet.scripted([[1, math.nan]]), "seconds_per_step"),
        (lambda: Fleet([0.1]), "Fleet.scripted"),
        (lambda: Fleet.phones(0), "size"),
        (lambda: Fleet.silos(2, spread="wide"), "spread"),
        (lambda: Fleet.equal(2).replace([2], dropout=0.1), "no device 2"),
        (lambda: Device(1, up_mbps=0), "up_mbps"),
        (lambda: Device(1, dropout=2), "dropout"),
        (lambda: Device(1, availability=[(0, 1)]), "Availability"),
        (lambda: Device(1, slowdowns=[2]), "Slowdown"),
        (lambda: Availability([(3, 2)]), "end"),
        (lambda: Availability([(0, 20)], period=10), "at most 10"),
        (lambda: Availability([0, 20]), "pair"),
        (lambda: Slowdown(0), "factor"),
        (lambda: Variation(0.1, low=0), "low"),
    ],
)
def test_bad_devices_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_one_device_can_be_chosen_by_a_numpy_index():
    fleet = Fleet.scripted([1, 3, 2]).replace(only=np.argmax([1, 3, 2]), dropout=0.5)
    assert [device.dropout for device in fleet] == [0, 0.5, 0]
