import csv
import math
import os
from collections import Counter
from itertools import islice
from pathlib import Path
from statistics import fmean, stdev

import pytest

from fedext import Fleet
from fedext.core.errors import SettingError
from fedext.experiment.options.spec import Spec
from fedext.experiment.setup.trial import make_fleet
from fedext.fleet import Availability
from fedext.strategies import FedAsync
from fedext.timing import simulate_timing

POPULATION = "device,compute_ms_per_sample,bandwidth_kbps\n1,10,1000\n2,20,2000\n3,30,3000\n4,40,4000\n"
TRACE = "device,start_s,end_s,period_s\npi,0,10,100\njetson,50,60,200\npi,90,100,100\npi,30,30,100\njetson,60,70,200\n"
PI, JETSON = Availability([(0, 10), (90, 100)], 100), Availability([(50, 70)], 200)
PUBLISHED = Path(os.environ.get("FEDEXT_TRACES", Path(__file__).parents[3] / "shared" / "traces"))


@pytest.fixture
def save(tmp_path):
    def write(text, name="t.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def availability(fleet):
    return [device.availability for device in fleet]


def test_a_speed_table_follows_fedscales_formulas(save):
    usual = Fleet.from_csv(save(POPULATION))[1].usual_conditions()
    assert usual.compute_seconds(steps=5, batch_size=16) == pytest.approx(3 * 16 * 5 * 20 / 1000)
    assert usual.download_seconds(2000 * 1024 // 8) == usual.upload_seconds(2000 * 1024 // 8) == pytest.approx(1)


def test_no_row_is_drawn_again_before_all_have_been(save):
    fleet = Fleet.from_csv(save(POPULATION), size=10, seed=3)
    assert sorted(Counter(fleet).values()) == [2, 2, 3, 3]
    assert Fleet.from_csv(save(POPULATION), size=3, seed=3).devices == fleet.devices[:3]
    assert len({Fleet.from_csv(save(POPULATION), size=1, seed=seed)[0] for seed in range(40)}) == 4


def test_equally_many_devices_take_a_trace_in_its_order(save):
    assert availability(Fleet.equal(2).with_availability(save(TRACE))) == [PI, JETSON]


def test_other_fleets_draw_from_it(save):
    assert Counter(availability(Fleet.equal(6).with_availability(save(TRACE)))) == {PI: 3, JETSON: 3}
    assert {Fleet.equal(1).with_availability(save(TRACE), seed)[0].availability for seed in range(20)} == {PI, JETSON}


def test_named_devices_find_their_own_rows(save):
    fleet = Fleet.from_csv(save("name,seconds_per_step\nJetson,1\nPi,2\n")).replace(dropout=0.1)
    fleet = fleet.with_bandwidth(save("device,down_mbps,up_mbps\npi,8,2\nphone,1,1\njetson,100,20\n"))
    assert [(device.down_mbps, device.up_mbps) for device in fleet] == [(100, 20), (8, 2)]
    assert availability(fleet.with_availability(save(TRACE))) == [JETSON, PI]
    with pytest.raises(SettingError, match="but not 'Jetson'"):
        fleet.with_availability(save(TRACE.replace("jetson", "nano")))


def test_a_trace_can_start_later(save):
    pi, jetson = availability(Fleet.equal(2).with_availability(save(TRACE), start=255))
    assert list(islice(pi.changes(), 4)) == [35, 55, 135, 155]  # online from 290 to 310, and 100 s later
    assert list(islice(jetson.changes(), 4)) == [0, 15, 195, 215]  # from 250 to 270, and 200 s later


def test_a_trace_without_a_period_ends(save):
    path = save("Client;Start;End\na;0;2,5\na;7,5;9\nb;4;inf\n")
    assert [list(own.changes()) for own in availability(Fleet.equal(2).with_availability(path, start=3))] == [
        [4.5, 6],
        [1],
    ]


def test_a_trace_decides_when_updates_arrive(save):
    fleet = Fleet.scripted([4.0]).with_availability(save("device,start_s,end_s,period_s\na,10,19,50\n"))
    result = simulate_timing(FedAsync(concurrency=1), 100, fleet, train_config={"local-steps": 1}, num_rounds=3)
    assert (result.seconds, result.lost) == (64, 1)  # at 14 and 18, one cut off at 19, and the third 4 s after 60


def test_a_varying_link_keeps_the_tables_mean_and_deviation(save):
    path = save("user,down_mean_kBps,down_sd_kBps,up_mean_kBps,up_sd_kBps\n0,1000,600,500,200\n")
    (device,) = Fleet.phones(1).with_bandwidth(path)
    tasks = [device.conditions(seed=0, index=0, task=task, start=0) for task in range(10_000)]
    down = [1 / task.download_seconds(1024) for task in tasks]
    assert fmean(down) == pytest.approx(1000, rel=0.02)  # four standard errors
    assert fmean(1 / task.upload_seconds(1024) for task in tasks) == pytest.approx(500, rel=0.02)
    assert stdev(down) == pytest.approx(1000 * (0.6 + 0.4) / 2, rel=0.06)


def test_the_options_combine(save):
    spec = Spec(
        fleet=str(save(POPULATION, "speeds.csv")),
        availability=save(TRACE, "trace.csv"),
        bandwidth=save("down_mbps,up_mbps\n8,inf\n", "links.csv"),
    )
    fleet = make_fleet(spec, 8, seed=1)
    assert sorted(device.seconds_per_step for device in fleet) == pytest.approx(sorted([0.03, 0.06, 0.09, 0.12] * 2))
    assert {(device.down_mbps, device.up_mbps) for device in fleet} == {(8, math.inf)}
    assert Counter(availability(fleet)) == {PI: 4, JETSON: 4}
    assert len(make_fleet(Spec(fleet=str(save("seconds_per_step\n1\n2\n"))), 8, seed=1)) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TRACE.replace("50,60", "60,50"), "line 3: the window ends before it starts"),
        (TRACE.replace("90,100", "90,101"), "line 4: the window ends after the period"),
        (TRACE.replace("30,30,100", "30,30,99"), "line 5: the period differs"),
        (TRACE.replace("50,60", "-5,60"), "line 3: start_s must be a finite number of at least 0"),
        (TRACE.replace("pi,90", ",90"), "line 4: device has no value"),
        (TRACE.replace("period_s", "peroid_s"), "'peroid_s' meant to be period_s"),
        (TRACE.replace("end_s", "ends_s"), "no column named end_s. Did you mean 'ends_s'"),
        (POPULATION, "no column named start_s"),
    ],
)
def test_a_fault_in_a_trace_is_named(save, text, message):
    with pytest.raises(SettingError, match=message):
        Fleet.equal(1).with_availability(save(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (POPULATION.replace("4,40", "4,0"), "line 5: compute_ms_per_sample must be a finite number above 0"),
        (POPULATION.replace("bandwidth", "bandwith"), "meant to be bandwidth_kbps"),
        (POPULATION.replace("_kbps", "_mbps"), "meant to be bandwidth_kbps"),
        (POPULATION.replace("device", "up_mbps"), "both down_mbps and bandwidth_kbps"),
    ],
)
def test_a_fault_in_a_population_is_named_whichever_rows_are_drawn(save, text, message):
    with pytest.raises(SettingError, match=message):
        Fleet.from_csv(save(text), size=1)


def test_a_table_without_links_is_refused(save):
    with pytest.raises(SettingError, match="needs the columns down_mbps and up_mbps"):
        Fleet.equal(1).with_bandwidth(save(TRACE))


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="set FEDEXT_TRACES to a folder with the published traces")
def test_the_published_traces_are_read_as_they_are():
    speeds, trace, links = (
        PUBLISHED / f"{name}.csv" for name in ("fedscale_capacity_100", "fedscale_availability_100", "flash_bandwidth")
    )
    fleet = Fleet.from_csv(speeds).with_availability(trace)
    with speeds.open() as file:
        expected = [0.003 * float(row["compute_ms_per_sample"]) for row in csv.DictReader(file)]
    assert [device.seconds_per_step for device in fleet] == pytest.approx(expected)
    online = Counter()
    with trace.open() as file:
        for row in csv.DictReader(file):
            online[row["device"]] += int(row["end_s"]) - int(row["start_s"])
    assert [sum(end - start for start, end in own.windows) for own in availability(fleet)] == list(online.values())
    assert len({device.up_mbps for device in fleet.with_bandwidth(links)}) == len(links.read_text().splitlines()) - 1


def linked(save, fleet, links):
    fleet = Fleet.from_csv(save(fleet, "fleet.csv")).with_bandwidth(save(links))
    return [device.down_mbps for device in fleet]


NAMED = "name,seconds_per_step\npi,1\njetson,2\n"
LINKS = "device,down_mbps,up_mbps\njetson,100,1\npi,8,1\n"


@pytest.mark.parametrize(
    ("fleet", "links"),
    [
        (NAMED, LINKS.replace("device", "hostname")),
        (NAMED.replace("name", "hostname"), LINKS),
        (NAMED, "id,board,down_mbps,up_mbps\n1,jetson,100,1\n2,pi,8,1\n"),
        (NAMED, LINKS + "pi,8,1\n"),
        (NAMED.replace("jetson", "Pi"), LINKS.replace("jetson", "Pi")),
        ("name,seconds_per_step\n10.0.1.11,1\n10.0.11.1,2\n", "name,down_mbps,up_mbps\n10.0.11.1,100,1\n10.0.1.11,8,1"),
    ],
)
def test_names_are_matched_under_any_header(save, fleet, links):
    assert linked(save, fleet, links) == [8, 100]


def test_names_that_match_none_are_reported(save, caplog):
    assert linked(save, NAMED, LINKS.replace("jetson", "a").replace("pi", "b")) == [100, 8]
    assert "none of the fleet's names" in caplog.text


def test_a_missing_address_does_not_take_a_similar_ones_row(save):
    with pytest.raises(SettingError, match=r"but not '10\.0\.11\.1'"):
        linked(save, "name,seconds_per_step\n10.0.1.11,1\n10.0.11.1,2\n", "name,down_mbps,up_mbps\n10.0.1.11,8,1\n")


@pytest.mark.parametrize("again", ["pi", "Pi", "pi\u200b", "p\u00a0i"])
def test_a_device_with_two_links_is_refused(save, again):
    with pytest.raises(SettingError, match="names a device twice"):
        linked(save, NAMED, f"{LINKS}{again},9,1\n")


def test_a_name_twice_among_drawn_links_is_reported(save, caplog):
    Fleet.equal(2).with_bandwidth(save(LINKS + "Pi,9,1\n"))
    assert "names a device twice" in caplog.text


@pytest.mark.parametrize("again", ["Pi", "pi\u200b"])
def test_a_trace_with_two_spellings_of_a_device_is_refused(save, again):
    for fleet in (Fleet.equal(2), Fleet.from_csv(save(NAMED))):
        with pytest.raises(SettingError, match="has both"):
            fleet.with_availability(save(TRACE.replace("pi,90", f"{again},90")))


def test_a_trace_in_unix_timestamps_needs_a_start(save):
    path = save("device,start_s,end_s\na,1700000010,1700000020\nb,1700000000,1700000005\n")
    with pytest.raises(SettingError, match=r"Unix timestamp.* the earliest, 1700000000,"):
        Fleet.equal(2).with_availability(path)
    with pytest.raises(SettingError, match="every window has ended"):
        Fleet.equal(2).with_availability(path, start=1.7e12)
    fleet = Fleet.equal(2).with_availability(path, start=1_700_000_000)
    assert availability(fleet) == [Availability([(10, 20)]), Availability([(0, 5)])]


def test_what_a_trace_cannot_follow_is_reported(save, caplog):
    Fleet.equal(2).with_availability(save("device,start_s,end_s,repeat\na,0,9,60\nb,1700000000,1700000005,60\n"))
    assert "repeat is ignored" in caplog.text
    assert "line 3: 'b' first comes online after years" in caplog.text


def test_fedscales_own_names_for_its_two_columns_are_read(tmp_path):
    (path := tmp_path / "capacity.csv").write_text("device,Computation,communication\n1,100,2000\n")
    (device,) = Fleet.from_csv(path, 1)
    assert (device.seconds_per_step, device.up_mbps) == pytest.approx((0.3, 2.048))
    assert Fleet.equal(1).with_bandwidth(path)[0].down_mbps == pytest.approx(2.048)
