"""A simulated run stands in for a real one, since its devices are known."""

import errno
import math

import pytest
from flwr.app import ConfigRecord

from fedext import Fleet
from fedext.cli import main
from fedext.cli.output import print_table
from fedext.fleet import Availability, Device, Variation
from fedext.runs import label
from fedext.runs.nodes import health
from fedext.runs.reading import read_history
from fedext.strategies import AsyPFL, FedBuff, FedCompass, FedOpt, TimelyFL
from fedext.wire import about
from tests.fake_grid import ThreadGrid
from tests.helpers import client, play, record
from tests.strategies.contenders import CONFIG, MODEL, obedient

FLEET = Fleet([Device(0.1, latency=2), Device(0.3, latency=1), Device(1.0, latency=3)])


def calibrated(folder, strategy, fleet, seconds=300):
    play(strategy, fleet, obedient(), MODEL, CONFIG, max_seconds=seconds, out=folder)
    assert main(["calibrate", str(folder)]) == 0
    return Fleet.from_csv(folder / "fleet.csv")


@pytest.mark.parametrize("make", [FedBuff, FedCompass, AsyPFL, TimelyFL, lambda: FedOpt(deadline=8)])
def test_any_strategys_log_gives_back_speeds_and_overheads(tmp_path, make):
    fleet = calibrated(tmp_path, make(), FLEET)
    assert [device.seconds_per_step for device in fleet] == pytest.approx([0.1, 0.3, 1], rel=1e-4)
    assert [device.latency for device in fleet] == pytest.approx([2, 1, 3], rel=1e-4)
    assert {(device.dropout, device.availability, device.batch_size) for device in fleet} == {(0, None, 4)}


def test_variation_dropouts_and_outages_are_measured(tmp_path):
    varying = Device(0.2, latency=1, disturbance=Variation(0.2), latency_variation=Variation(0.1), dropout=0.1)
    away = Device(1, availability=Availability([(0, 80)], period=100))
    first, second = calibrated(tmp_path, FedBuff(1), Fleet([varying, away]), seconds=3000)
    # About 1,000 tasks: these bounds are three standard errors.
    assert (first.disturbance.sd, first.latency_variation.sd) == pytest.approx((0.2, 0.1), rel=0.07)
    assert (first.dropout, second.dropout) == (pytest.approx(0.1, abs=0.03), 0)
    assert (tmp_path / "fleet.csv").read_text().splitlines()[2].endswith(",80,20")


def test_a_fleet_from_one_strategy_predicts_another(tmp_path):
    noisy = FLEET.replace(disturbance=Variation(0.2), latency_variation=Variation(0.2))
    fleet = calibrated(tmp_path, FedBuff(), noisy, seconds=1000)
    real, predicted = (play(FedOpt(), f, obedient(), MODEL, CONFIG, num_rounds=100, seed=1) for f in (noisy, fleet))
    assert predicted.result.seconds == pytest.approx(real.result.seconds, rel=0.05)


def test_a_stock_client_is_measured_as_the_virtual_clock_counts_it(tmp_path, capsys):
    app, config = client(lambda call: call.reply(call.w, num_examples=100)), {"local-epochs": 2, "batch-size": 32}
    play(FedBuff(1), [0.5, 1000], app, config=config, max_seconds=40, out=tmp_path)
    assert main(["calibrate", str(tmp_path)]) == 0
    assert [device.seconds_per_step for device in Fleet.from_csv(tmp_path / "fleet.csv")] == [0.5]
    shown = capsys.readouterr().out
    assert "Left out, as they finished no task: 1." in shown
    assert "the overhead includes them" in shown
    assert main(["calibrate", str(tmp_path)]) == 2
    assert "exists already" in capsys.readouterr().err


def test_a_run_that_is_going_shows_its_slow_gone_and_failing_nodes(tmp_path, capsys):
    def look(event):
        if event["kind"] == "aggregate" and event["time"] == 30 and not seen:
            seen.extend(health(read_history(tmp_path)).lines)
            assert main(["report", str(tmp_path)]) == 0

    def train(call):
        if call.node == 4:
            raise OSError("<b>\x1b[2Jno data</b>")
        return call.w

    fleet = Fleet.scripted([1, 1, 4, 1, 1, [1, 500], 1]).replace([3], availability=Availability([(0, 10.5)]))
    seen, fleet = [], fleet.replace([6], availability=Availability([(20, math.inf)]))
    play(FedBuff(1), fleet, client(train), max_seconds=40, out=tmp_path, watch=look)
    assert [(line["Node"], line["State"]) for line in seen[:5]] == [
        *(("3", "gone"), ("4", "failing"), ("5", "overdue"), ("2", "slow"), ("0", "ok"))
    ]
    assert (seen[0]["Now"], seen[2]["Now"]) == ("offline for 19.5 s", "working for 29 s")
    shown, page = capsys.readouterr().out, (tmp_path / "report.html").read_text()
    assert "running for 30 s" in shown
    assert "1 gone, 1 failing, 1 overdue, 1 slow, 3 ok" in page
    assert "\x1b" not in shown
    assert "<b>" not in page


def test_a_slow_node_shows_even_if_its_tasks_are_cut_to_fit(tmp_path):
    def look(event):
        if event["kind"] == "aggregate" and event["time"] > 90:
            seen[:] = health(read_history(tmp_path)).lines

    seen = []
    play(FedCompass(1, 20), [0.1, 0.1, 1], obedient(), MODEL, CONFIG, max_seconds=100, out=tmp_path, watch=look)
    assert [(line["State"], line["Usual task"], line["Step"]) for line in seen[:2]] == [
        *(("slow", "2 s", "1 s"), ("ok", "2 s", "0.1 s"))
    ]


def test_loading_the_app_does_not_make_a_warm_node_slow(tmp_path):
    def look(event):
        if event["kind"] == "aggregate":
            seen[:] = health(read_history(tmp_path)).lines

    app = client(lambda call: call.reply(compute_seconds=1, download_bytes=0, download_seconds=0))
    seen, fleet = [], Fleet([Device(1), Device(1), Device(1, startup_seconds=5.5)])
    play(FedBuff(1), fleet, app, max_seconds=8, out=tmp_path, watch=look)
    assert sorted(line["Replies"] for line in seen)[0] == "2"
    assert [(line["State"], line["Usual task"]) for line in seen] == [("ok", "1 s")] * 3


def test_a_fleet_file_is_written_whole_or_not_at_all(tmp_path, monkeypatch, capsys):
    def fill_the_disk(path, rows):
        path.write_text("name,")
        raise OSError(errno.ENOSPC, "No space left on device")

    play(FedBuff(), [1], num_rounds=1, out=tmp_path)
    before = set(tmp_path.iterdir())
    with monkeypatch.context() as patch:
        patch.setattr("fedext.fleet.fleet_file.write_fleet", fill_the_disk)
        assert main(["calibrate", str(tmp_path)]) == 1
    assert f"Cannot write to {tmp_path}: No space left on device." in capsys.readouterr().err
    assert set(tmp_path.iterdir()) == before
    (tmp_path / "link.csv").symlink_to("nowhere")
    assert main(["calibrate", str(tmp_path), "--out", str(tmp_path / "link.csv")]) == 2
    assert main(["calibrate", str(tmp_path)]) == 0


def test_a_warm_nodes_transfers_reach_the_log_and_no_metric(tmp_path):
    link = {"download_seconds": 0.0, "download_bytes": 8}
    app = client(lambda call: call.reply(loss=1, **link if call.task else {}), lambda call: {"loss": 2, **link})
    run = play(FedBuff(1, fraction_evaluate=1), [1], app, num_rounds=2, log_train_metrics=True)
    assert [{key: event[key] for key in event if "load" in key} for event in run.of("arrival")] == [{}, link]
    assert run.of("arrival", "metrics") == [{"loss": 1}] * 2
    assert (dict(run.result.train_metrics_clientapp[2]), dict(run.result.evaluate_metrics_clientapp[2])) == (
        *({"loss": 1}, {"loss": 2}),
    )


LINKED = Fleet([Device(0.1, 8, 2, latency=0.2, startup_seconds=7), Device(0.5, 40, 4, latency=0.1, startup_seconds=3)])


def on_warm_nodes(strategy, fleet, size, out=None, error=lambda call: 1):
    """Its clients time their links as a warm node does. `size` is the model's, in bytes."""

    def train(call):
        device, steps = fleet[call.node], call.config["local-steps"]
        link = {"download_bytes": size, "download_seconds": error(call) * 8 * size / device.down_mbps / 1e6}
        if call.task:
            link |= {"upload_bytes": size, "upload_seconds": 8 * size / device.up_mbps / 1e6}
        return call.reply(local_steps=steps, compute_seconds=1, **link)

    return play(strategy, fleet, client(train), [0] * (size // 8), {"local-steps": 10}, num_rounds=16, out=out)


def measured(folder):
    assert main(["calibrate", str(folder)]) == 0
    return Fleet.from_csv(folder / "fleet.csv")


def test_links_and_the_first_task_are_set_apart_so_another_size_is_predicted(tmp_path, capsys):
    on_warm_nodes(FedBuff(), LINKED, 200_000, tmp_path)
    fleet = measured(tmp_path)
    for name in ("seconds_per_step", "down_mbps", "up_mbps", "latency", "startup_seconds"):
        assert [getattr(one, name) for one in fleet] == pytest.approx([getattr(one, name) for one in LINKED], rel=1e-4)
    assert "Transfers were not timed" not in capsys.readouterr().out
    # Transfers now take 5 s and 2.2 s, so tasks take 6.4 s and 7.4 s. The first round waits for 7 s + 6.4 s.
    assert on_warm_nodes(FedOpt(), fleet, 1_000_000).result.seconds == pytest.approx(13.4 + 15 * 7.4, rel=1e-4)


def test_a_lost_packet_does_not_make_a_small_models_link_slow(tmp_path, capsys):
    on_warm_nodes(FedOpt(), LINKED, 800, tmp_path, error=lambda call: 300 if call.task == 4 else 1)
    assert [device.down_mbps for device in measured(tmp_path)] == [8, 40]
    assert "Rates are rough" in capsys.readouterr().out


@pytest.mark.parametrize("error", [0, 50])
def test_wrong_timings_of_a_link_leave_a_tasks_time_right(tmp_path, error):
    real = on_warm_nodes(FedOpt(), LINKED, 200_000, tmp_path, error=lambda call: error)
    predicted = play(FedOpt(), measured(tmp_path), None, [0] * 25_000, {"local-steps": 10}, num_rounds=16)
    assert predicted.result.seconds == pytest.approx(real.result.seconds, rel=1e-4)


def test_messages_too_small_to_time_leave_the_transfers_in_the_overhead(tmp_path, capsys):
    app = client(lambda call: call.reply(compute_seconds=1, download_bytes=0, download_seconds=0))
    play(FedBuff(1), Fleet([Device(1, 0.001, startup_seconds=5)]), app, [0] * 125, num_rounds=5, out=tmp_path)
    (device,) = measured(tmp_path)
    assert (device.down_mbps, 2 * device.latency, device.startup_seconds) == (math.inf, 8, 5)
    assert "the overhead includes them" in capsys.readouterr().out


@pytest.mark.usefixtures("assemble_at_once")
@pytest.mark.parametrize(
    ("partitions", "task", "names", "is_remarked"),
    [
        ([2, 0, 1], {}, ["201", "302", "100"], False),
        ([2, 0, 0], {}, ["100", "201", "302"], True),
        ([3, 2, 1], {}, ["100", "201", "302"], True),
        (["two", 0, 1], {}, ["100", "201", "302"], True),
        ([2, 0, 1], {"dataset": "sites.csv"}, ["100", "201", "302"], False),
    ],
)
def test_an_apps_rows_are_in_order_of_partition(tmp_path, capsys, partitions, task, names, is_remarked):
    def train(call):
        reply = call.reply()
        reply.content[about.RECORD] = ConfigRecord({"device": "cpu", "fedext": "1", "partition": partitions[call.node]})
        return reply

    FedOpt().start(ThreadGrid(client(train), [100, 201, 302]), record({"w": [0.0]}), 1, out=tmp_path)
    if task:
        label.write(tmp_path, label.Label("fedavg", None, task))
    assert main(["calibrate", str(tmp_path)]) == 0
    assert [line.split(",")[0] for line in (tmp_path / "fleet.csv").read_text().splitlines()[1:]] == names
    shown = capsys.readouterr().out
    assert ("Put them into that order" in shown) is is_remarked
    assert f"fedext compare {'EXPERIMENT.toml' if task else '--app FOLDER'} --fleet" in shown


@pytest.mark.parametrize("columns", [20, 64, 80, 200])
def test_a_table_splits_no_word_and_fits_where_it_can(monkeypatch, capsys, columns):
    line = {"Node": "15200136255440451278", "Step": "0.162 s ±27%", "Mbit/s down, up": "-, -", "Start-up": "58.5 s"}
    line |= {
        "Now": "the file /a/path/of/well/over/28/letters is lost" if columns == 200 else "no data",
        "Offline": "0%",
    }
    monkeypatch.setenv("COLUMNS", str(columns))
    print_table([line])
    shown = capsys.readouterr().out
    assert sorted(shown.replace("─", "").split()) == sorted(" ".join([*line, *line.values()]).split())
    assert max(map(len, shown.splitlines())) <= max(columns, 50 + 2 * 6)  # the longest words, and the gaps
