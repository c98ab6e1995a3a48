"""The gateway and a device's check, against a stand-in for the SuperLink."""

import shutil
import ssl
import subprocess
import sys
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import httpx
import pytest

from fedext.cli import main
from fedext.deploy.brief import Brief
from fedext.deploy.bundles import ServerBundle, create
from fedext.deploy.node import checkup
from fedext.deploy.processes import free_port
from fedext.deploy.server.gateway import gateway
from fedext.deploy.server.submission import Submission
from fedext.deploy.server.supervisor import Server

BRIEF = Brief("digits", "iid", 2, 0, "linear", [1, 8, 8], 10)


@pytest.fixture
def lab(tmp_path, request):
    class Echo(BaseHTTPRequestHandler):
        def do_POST(self):
            reached.append(self.path)
            body = self.headers["signature"].encode() + self.rfile.read(int(self.headers["content-length"]))
            self.send_response(401)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    reached, (folder, device, _) = [], create(tmp_path / "lab", "127.0.0.1", free_port(), ["pi", "other"])
    bundle, tls = ServerBundle.read(folder), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(bundle.certificate, bundle.key)
    needs = {"task": getattr(request, "param", BRIEF).to_json()}
    describe = Server(bundle, Submission(tmp_path, {}, tmp_path, needs=needs), print).describe
    with HTTPServer(("127.0.0.1", 0), Echo) as superlink:
        superlink.socket = tls.wrap_socket(superlink.socket, server_side=True)
        threading.Thread(target=superlink.serve_forever, args=(0.01,), daemon=True).start()
        trust = ssl.create_default_context(cafile=bundle.authority)
        with (
            gateway(bundle, f"127.0.0.1:{superlink.server_port}", describe),
            httpx.Client(base_url=f"https://127.0.0.1:{bundle.port}", verify=trust, trust_env=False) as client,
        ):
            yield SimpleNamespace(client=client, reached=reached, device=device, superlink=superlink)
        superlink.shutdown()


def test_a_devices_call_and_its_answer_pass_unchanged(lab):
    answer = lab.client.post("/v1/fleet/pull-messages", content=b"\0body", headers={"signature": "abc"})
    assert (answer.status_code, answer.content, lab.reached) == (401, b"abc\0body", ["/v1/fleet/pull-messages"])


def test_no_other_call_reaches_the_superlink(lab):
    paths = ["/v1/control/start-run", "/v1/runtime/claim-task", "/docs", "/v1/fleet/..%2Fcontrol%2Fstart-run"]
    assert {lab.client.post(path).status_code for path in [*paths, "/v1/fleet/%2E%2E"]} == {404}
    assert lab.reached == []


def test_a_stranger_learns_only_the_time(lab):
    assert lab.client.get("/fedext", params={"key": "00"}).json().keys() == {"is_known", "time"}


def test_while_the_superlink_is_away_devices_are_told_to_retry(lab):
    lab.superlink.shutdown()
    lab.superlink.server_close()
    assert lab.client.post("/v1/fleet/pull-messages").status_code == 503


def check(device, capsys):
    status, lines = main(["deploy", "check", str(device)]), capsys.readouterr().out.splitlines()
    return status, {line.split()[1]: line for line in lines if line.startswith("FAULT")}, "\n".join(lines)


def test_a_good_device_passes(lab, capsys):
    status, faults, shown = check(lab.device, capsys)
    assert (status, faults) == (0, {})
    assert "719 training" in shown


@pytest.mark.parametrize(("ahead", "is_refused"), [(8, True), (3, False), (-200, False), (-400, True)])
def test_a_clock_that_flower_would_refuse_is_a_fault(lab, capsys, monkeypatch, ahead, is_refused):
    monkeypatch.setattr(checkup, "time", SimpleNamespace(time=lambda: time.time() + ahead))
    status, faults, shown = check(lab.device, capsys)
    assert (status, list(faults)) == ((1, ["clock"]) if is_refused else (0, []))
    assert "timedatectl" in shown


@pytest.mark.parametrize(("file", "topic"), [("ca.crt", "certificate"), ("node.key", "key")])
def test_a_file_from_another_deployment_is_a_fault(lab, capsys, tmp_path, file, topic):
    shutil.copy(create(tmp_path / "elsewhere", "127.0.0.1", None, ["pi"])[1] / file, lab.device)
    status, faults, _ = check(lab.device, capsys)
    assert (status, list(faults)) == (1, [topic])


@pytest.mark.parametrize(
    ("old", "new", "topic", "words"),
    [
        ('data = "partition"', 'data = "none.npz"', "data", "does not exist"),
        ('device = "auto"', 'device = "cuda:99"', "CUDA", "no CUDA device"),
        ('host = "127.0.0.1"', 'host = "localhost"', "certificate", "Hostname mismatch"),
    ],
)
def test_a_wrong_setting_is_a_fault(lab, capsys, old, new, topic, words):
    (lab.device / "node.toml").write_text((lab.device / "node.toml").read_text().replace(old, new))
    assert words in check(lab.device, capsys)[1][topic]


@pytest.mark.parametrize(("line", "words"), [("", "must say where the data is"), ('data = "x.npz"', "x.npz, does not")])
def test_a_node_without_its_data_does_not_join(lab, capsys, line, words):
    settings = (path := lab.device / "node.toml").read_text().replace('"auto"', '"cpu"')
    path.write_text(settings.replace('data = "partition"', line))
    assert main(["deploy", "node", str(lab.device)]) == 2
    assert words in capsys.readouterr().err


def test_a_server_that_is_not_there_is_a_fault(tmp_path, capsys):
    _, device = create(tmp_path, "127.0.0.1", free_port(), ["pi"])
    assert "does not answer" in check(device, capsys)[1]["server"]
    assert "firewall lets port" in check(device, capsys)[1]["server"]


def test_a_node_that_cannot_ask_the_server_warns_of_a_missing_file(tmp_path, capsys, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    _, device = create(tmp_path, "127.0.0.1", free_port(), ["pi"])
    settings = (path := device / "node.toml").read_text().replace('"auto"', '"cpu"')
    path.write_text(settings.replace('data = "partition"', 'data = "x.npz"'))
    monkeypatch.setattr("fedext.deploy.node.supervisor.supernode", interrupt)
    main(["deploy", "node", str(device)])
    assert f"WARNING: This device's data, {device / 'x.npz'}, does not exist." in capsys.readouterr().out


COLUMN = {"name": "heat", "mean": 0.0, "scale": 1.0, "gaps": False}
ENCODING = {"version": 1, "label": {"name": "y", "classes": ["a", "b"]}, "columns": [COLUMN], "client_column": None}
TABLE = Brief("all.csv", "iid", 2, 0, "linear", [1], 2, encoding=ENCODING)


@pytest.mark.parametrize(
    ("lab", "words"), [(TABLE, "is on a table"), (replace(BRIEF, clients=0), "has 0 partitions")], indirect=["lab"]
)
def test_a_node_without_a_share_of_the_data_does_not_join(lab, capsys, words):
    (path := lab.device / "node.toml").write_text(path.read_text().replace('"auto"', '"cpu"'))
    assert main(["deploy", "node", str(lab.device)]) == 2
    assert [words in line for line in capsys.readouterr().err.splitlines()] == [True]


@pytest.mark.parametrize("lab", [TABLE], indirect=True)
@pytest.mark.parametrize(("heat", "grade"), [(1, "ok"), (11, "warning")])
def test_a_doubt_about_the_data_grades_its_line(lab, capsys, heat, grade):
    (lab.device / "own.csv").write_text("heat,y\n" + f"{heat},a\n{heat},b\n" * 10)
    (path := lab.device / "node.toml").write_text(path.read_text().replace('data = "partition"', 'data = "own.csv"'))
    status, _, shown = check(lab.device, capsys)
    line = shown.splitlines()[-1]
    assert (status, line.split()[:2], "lies 11 deviations" in line) == (0, [grade, "data"], heat == 11)


def test_a_nodes_supervisor_loads_neither_pytorch_nor_flower():
    code = "import sys, fedext.deploy.node.supervisor; sys.exit('torch' in sys.modules or 'flwr' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
