import math

import pytest

from fedext import Fleet
from fedext.fleet import Device, Slowdown
from fedext.strategies import FedAsync
from fedext.timing import simulate_timing
from tests.helpers import play

PLAIN = "seconds_per_step,down_mbps,up_mbps\n0.5,8,2\n1.25,100,12.5\n"
EXPECTED = [(0.5, 8, 2), (1.25, 100, 12.5)]


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "devices.csv").write_bytes(text.encode(encoding))
    return [(d.seconds_per_step, d.down_mbps, d.up_mbps) for d in Fleet.from_csv(tmp_path / "devices.csv")]


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", ";").replace(".", ","),
        PLAIN.replace(",", " , "),
        "sep=;\n" + PLAIN.replace(",", ";"),
        "Our lab's devices\n\n" + PLAIN.replace("\n", "\n,,\n"),
        'Name,Up Mbps,Seconds per step,DOWN-MBPS\n"Pi, café",2,0.5,8\nJetson,"12,5",1.25,1e2',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    assert read(tmp_path, text, encoding) == EXPECTED


def test_links_are_optional(tmp_path):
    assert read(tmp_path, "seconds_per_step\n0,5\n") == [(0.5, math.inf, math.inf)]
    assert read(tmp_path, "seconds_per_step,up_mbps\n1.125,2\n") == [(1.125, math.inf, 2)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no column named seconds_per_step"),
        ("speed\n1\n", "no column named seconds_per_step"),
        ("seconds_per_step\n", "no rows"),
        ("seconds_per_step,up_mbps\n1,2\n1,\n", "line 3: up_mbps is empty"),
        ("seconds_per_step\n1\n\nfast\n", "line 4: seconds_per_step is 'fast'"),
        ("name,seconds_per_step\npi,1\nTotal:,1\n", "line 3: this looks like a total"),
        ("seconds_per_step\nnan\n", "line 2"),
        ("seconds_per_tsak\n1\n", "Did you mean 'seconds_per_tsak'"),
        ("seconds_per_task\n1\n0\n", "line 3: seconds_per_task must be a number above 0"),
        ("seconds_per_task,count\n1,2\n1,2.5\n", "line 3: count must be a whole number"),
        ("seconds_per_task,count\n1,-2\n", "line 2: count must be a finite number of at least 0"),
        ("seconds_per_task,count\n1,0\n", "Every count"),
        ("seconds_per_task,count\n1,1e300\n", "over 10,000,000 devices"),
        ("seconds_per_step\n-1\n", "line 2: seconds_per_step must be a number above 0"),
        ("seconds_per_step,up_mbps\n0,5,2\n", "more values than columns"),
        ("seconds_per_step,up_mpbs\n1,2\n", "'up_mpbs' meant to be up_mbps"),
        ("seconds_per_step,seconds per step\n1,2\n", "appears twice"),
        ('seconds_per_step,up_mbps\n0.5,"1,000"\n', "thousands or decimals"),
        ("seconds_per_step;up_mbps\n0,5;1.000\n", "thousands or decimals"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"nowhere\.csv"):
        Fleet.from_csv(tmp_path / "nowhere.csv")


def test_a_fleet_takes_links_in_any_form(tmp_path):
    assert read(tmp_path, "seconds_per_step,bandwidth_kbps\n1,1000\n") == [(1, *[pytest.approx(1.024)] * 2)]
    assert read(tmp_path, "seconds_per_step,down_mean_kBps,up_mean_kBps\n1,1000,500\n") == [
        (1, pytest.approx(8.192), pytest.approx(4.096))
    ]


@pytest.mark.parametrize("name", ["down_MBps", "Up (MBps)", "down_MB/s", "down_kbps", "bandwidth_mbps"])
def test_a_link_in_another_unit_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match=r"megabytes|if its unit differs"):
        read(tmp_path, f"seconds_per_step,{name}\n1,2\n")


@pytest.mark.parametrize(
    ("text", "ignored"),
    [
        ("seconds_per_step,latency\n1,2\n", "latency"),
        ("seconds_per_step,uplink\n1,5 Mbit\n", "uplink"),
        ("seconds_per_step,compute_ms_per_sample\n1,2\n", "compute_ms_per_sample"),
        ("seconds_per_step,up_mbps,up_mpbs\n1,2,3\n", "up_mpbs"),
        ("compute_ms_per_sample,dropout\n1,0.5\n", "dropout"),
        ("name,tasks,seconds_per_step,notes\npi,4,1,on the shelf\n", None),
    ],
)
def test_a_column_that_may_be_a_setting_is_not_passed_over(tmp_path, caplog, text, ignored):
    read(tmp_path, text)
    assert f"{ignored} is ignored" in caplog.text if ignored else not caplog.text


def test_outages_follow_the_seed(tmp_path):
    (path := tmp_path / "devices.csv").write_text("seconds_per_step,online_seconds,offline_seconds\n1,60,20\n1,60,20\n")
    fleets = [Fleet.from_csv(path, seed=seed).devices for seed in (0, 1)]
    assert fleets == [Fleet.scripted([1, 1]).with_churn(60, 20, seed).devices for seed in (0, 1)]
    assert fleets[0] != fleets[1]


def test_a_fleet_past_the_limit_is_refused(tmp_path, monkeypatch):
    (path := tmp_path / "devices.csv").write_text(PLAIN)
    for make in (Fleet.equal, Fleet.phones, Fleet.silos, lambda size: Fleet.from_csv(path, size)):
        with pytest.raises(ValueError, match="10,000,000 devices at most"):
            make(10**9)
    monkeypatch.setattr("fedext.fleet.fleet.MAX_DEVICES", 1)
    with pytest.raises(ValueError, match="over 1 devices"):
        Fleet.from_csv(path)


def test_a_run_that_began_with_the_outages_of_seed_0_goes_on_with_them(tmp_path):
    (path := tmp_path / "f.csv").write_text("seconds_per_step,online_seconds,offline_seconds\n1,3,3\n2,3,3\n")

    def run(fleet_seed, seconds, out):
        fleet = Fleet.from_csv(path, seed=fleet_seed).replace(latency=0.1)
        return play(FedAsync(), fleet, seed=1, max_seconds=seconds, out=tmp_path / out, resume=True).result.times

    run(0, 10, "begun")
    assert run(1, 30, "begun") == run(0, 30, "unbroken") != run(1, 30, "new")


def fleet_of(tmp_path, text, **options):
    (tmp_path / "devices.csv").write_text(text)
    return Fleet.from_csv(tmp_path / "devices.csv", **options)


@pytest.mark.parametrize("size", [None, 3, 9])
@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("name,seconds_per_step,online_seconds,offline_seconds", ["pi,2,60,5", "spare,9,1,0", "jetson,1,60,0"]),
        ("compute_ms_per_sample", ["10", "20", "30"]),
    ],
)
def test_a_count_gives_the_devices_that_repeated_rows_do(tmp_path, header, rows, size):
    counted = "\n".join([f"{header},Count", *(f"{row},{count}" for row, count in zip(rows, [3, 0, 2], strict=True))])
    repeated = "\n".join([header, *[rows[0]] * 3, *[rows[2]] * 2])
    first, second = (fleet_of(tmp_path, text, size=size, seed=4).devices for text in (counted, repeated))
    assert (first, len(first)) == (second, size or 5)


def test_a_task_may_take_its_seconds_whatever_its_steps(tmp_path):
    fleet = fleet_of(tmp_path, "seconds_per_task,overhead_seconds,startup_seconds\n3,1,10\n")
    for steps in (1, 50):
        run = play(FedAsync(), fleet, config={"local-steps": steps}, num_rounds=2)
        timed = simulate_timing(FedAsync(), 8, fleet, train_config={"local-steps": steps}, num_rounds=2)
        assert run.of("arrival", "time") == timed.times[1:] == [14, 18]
    assert play(FedAsync(), fleet.replace(slowdowns=[Slowdown(2)]), num_rounds=1).result.seconds == 10 + 1 + 2 * 3


def test_columns_that_were_ignored_beside_the_steps_still_are(tmp_path):
    text = "seconds_per_step,seconds_per_task,country,standup_seconds\n0.5,10,NZ,1\n"
    assert fleet_of(tmp_path, text).devices == (Device(0.5),)
