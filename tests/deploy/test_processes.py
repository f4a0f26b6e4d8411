"""Real coordinators and sites, as processes on loopback."""

import json
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from helpers import load_test_data, save_image

import fedtemper
from fedtemper import FedtemperError, Run, UsageError
from fedtemper.deploy import api

SITES = ("east", "north", "south")
COMMON = {"model": "tempernet-small", "epsilon": 0.1, "attacks": "fgsm", "threads": 1, "workers": 1}
SCAFFOLD = {**COMMON, "recipe": "gear", "aggregator": "scaffold", "attack_steps": 1, "eval_every": 100}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class DeploymentFixture:
    """Three sites with different classes; `south` is scarce. all.csv is the same data for a simulation."""

    def __init__(self):
        self.processes, self.port = {}, find_free_port()
        images, rows = load_test_data("digits").get_all_images(), {name: [] for name in SITES}
        for n in range(700):
            label = int(images.labels[n])
            name = SITES[0 if label < 5 else 1 if label < 9 else 2]
            save_image(
                Path(f"images/{n}.png"), (images.get_pixels(slice(n, n + 1))[0, 0] * 255).byte().numpy()
            )
            rows[name].append(f"images/{n}.png,{label},{name},{'train' if n < 550 else 'test'}\n")
        for name, lines in {**rows, "all": [line for local in rows.values() for line in local]}.items():
            Path(f"{name}.csv").write_text("file,label,site,split\n" + "".join(lines))
        api.init("hub", address=f"127.0.0.1:{self.port}")
        for name in SITES:
            api.invite("hub", name)

    def start(self, name, *arguments, prelude=""):
        script = f"import sys\n{prelude}\nfrom fedtemper.cli import main\nsys.exit(main())"
        with Path(f"{name}.log").open("a") as log:
            self.processes[name] = subprocess.Popen(
                [sys.executable, "-c", script, *arguments], stdout=log, stderr=log
            )

    def serve(self, settings, out=("--out", "run")):
        self.start(
            "hub",
            "coordinator",
            "serve",
            "hub",
            *out,
            *(f"--{k.replace('_', '-')}={v}" for k, v in settings.items()),
        )

    def join(self, *names, flags=(), **options):
        for name in names:
            local = (f"{name}.invite", "--data", f"{name}.csv", "--threads", "1")
            self.start(name, "site", "join", *local, *flags, **options)

    def kill(self, name):
        self.processes[name].kill()
        self.processes[name].wait()

    def log(self, name):
        return Path(f"{name}.log").read_text()

    def wait_for_rounds(self, more):
        target = len(Run("run").metrics()) + more
        wait_until(lambda: len(Run("run").metrics()) >= target or self.processes["hub"].poll() is not None)

    def exit_codes(self):
        return {name: process.wait(180) for name, process in self.processes.items()}

    def assert_same_as_simulation(self, settings):
        assert set(self.exit_codes().values()) == {0}, self.log("hub")
        assert "may not have the final model" not in self.log("hub")
        simulated = fedtemper.train(data="all.csv", partition="by-site", progress=False, **settings)
        for directory in ("run", *(f"runs/site-{name}" for name in SITES)):
            assert Run(directory).model_file.read_bytes() == simulated.model_file.read_bytes()


@pytest.fixture
def consortium(monkeypatch):
    monkeypatch.setenv("no_proxy", "localhost,127.0.0.1,::1/128")  # httpx cannot parse the last entry
    started = DeploymentFixture()
    yield started
    for name in started.processes:
        started.kill(name)


def find_superlink(consortium):
    hub = consortium.processes["hub"].pid
    (child,) = Path(f"/proc/{hub}/task/{hub}/children").read_text().split()
    arguments = Path(f"/proc/{child}/cmdline").read_text().split("\0")
    return f"https://127.0.0.1:{arguments[arguments.index('--port') + 1]}"


class Relay:
    """Stands between a site and the coordinator, so that the link can be cut."""

    def __init__(self, port):
        self.listener, self.is_up, self.open = socket.create_server(("127.0.0.1", 0)), True, []
        threading.Thread(target=self._accept, args=(port,), daemon=True).start()

    def _accept(self, port):
        while True:
            near = self.listener.accept()[0]
            try:
                far = socket.create_connection(("127.0.0.1", port)) if self.is_up else None
            except OSError:
                far = None
            if far is None:
                near.close()
                continue
            self.open += [near, far]
            for ends in ((near, far), (far, near)):
                threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def cut(self):
        self.is_up = False
        for end in self.open:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def test_gan_deployment_matches_simulation_and_rejects_uninvited_sites(consortium):
    settings = {**COMMON, "model": "dcgan", "rounds": 3, "synthesis": "ensemble", "gan_epochs": 200}
    consortium.serve(settings)
    wait_until(lambda: "Serving at" in consortium.log("hub"))

    api.join("east.invite", data="east.csv", check=True, progress=False)
    api.init("elsewhere", address=f"127.0.0.1:{consortium.port}")
    foreign = api.invite("elsewhere", "foreign")
    with pytest.raises(UsageError, match="not the coordinator that made this invitation"):
        api.join(foreign, data="east.csv", check=True, progress=False)
    foreign.write_text(
        json.dumps(json.loads(foreign.read_text()) | {"authority": Path("hub/ca.crt").read_text()})
    )
    with pytest.raises(UsageError, match="does not know this invitation"):
        api.join(foreign, data="east.csv", check=True, progress=False)
    trust = ssl.create_default_context(cafile="hub/ca.crt")
    for path in (
        "v1/control/start-run",
        "v1/control/register-node",
        "v1/fleet/register-node",
        "v1/fleet/..%2Fcontrol%2Fstart-run",
        "docs",
    ):
        assert (
            httpx.post(
                f"https://127.0.0.1:{consortium.port}/{path}", verify=trust, trust_env=False
            ).status_code
            == 404
        )

    assert (
        httpx.post(
            find_superlink(consortium) + "/v1/control/list-nodes", verify=trust, trust_env=False
        ).status_code
        == 403
    )
    Path("renamed.csv").write_text(re.sub(r",(\d),", r",digit \1,", Path("east.csv").read_text()))
    with pytest.raises(FedtemperError, match="class names do not fit"):
        api.join("north.invite", data="renamed.csv", check=True, progress=False)

    consortium.join(*SITES, flags=["--share-figures"])
    consortium.assert_same_as_simulation(settings)
    result, report = Run("run").result, Run("run").report_file.read_text()
    assert [row["natural"]["samples"] > 0 for row in result["per_client"]] == [
        False,
        False,
        False,
    ]  # or they would give the small site away
    assert result["samples"]["natural"] == 150
    assert "synthetic ones trained on" in report
    assert not any(private in report for private in ("t-SNE", "at each client", "<img"))
    sent = Path("runs/site-south/sent.jsonl").read_text()
    assert {json.loads(line)["asked"] for line in sent.splitlines()} == {
        "pool",
        "pooled",
        "hello",
        "prepare",
        "train",
        "look",
        "describe",
        "assess",
        "finish",
    }
    assert ".png" not in sent
    assert fedtemper.predict("runs/site-south", "images/0.png")[0]["class"] in map(str, range(10))
    assert api.status("hub")["state"] == "finished"

    consortium.start("hub", "coordinator", "evaluate", "hub", "run", "--attacks", "pgd")
    consortium.join(*SITES)
    assert set(consortium.exit_codes().values()) == {0}, consortium.log("hub")
    (later,) = Run("run").evaluations.iterdir()
    assert json.loads(later.read_text())["natural"] == result["natural"]


def test_failures_do_not_change_weights(consortium):
    settings, relay = {**SCAFFOLD, "rounds": 14}, Relay(consortium.port)
    invitation = Path("north.invite")
    invitation.write_text(
        invitation.read_text().replace(f":{consortium.port}", f":{relay.listener.getsockname()[1]}")
    )
    consortium.serve(settings)
    consortium.join(*SITES)

    consortium.wait_for_rounds(2)
    consortium.kill("east")
    wait_until(lambda: api.status("hub")["awaiting"] == ["east"])
    assert api.status("hub")["seconds_left"] > 0
    api.invite("hub", "late")
    with pytest.raises(FedtemperError, match="can take part in the next one"):
        api.join("late.invite", data="east.csv", progress=False)
    consortium.join("east")

    consortium.wait_for_rounds(2)
    consortium.processes["south"].send_signal(signal.SIGSTOP)
    time.sleep(3)
    consortium.processes["south"].send_signal(signal.SIGCONT)

    consortium.wait_for_rounds(2)
    relay.cut()
    time.sleep(3)
    relay.is_up = True

    consortium.wait_for_rounds(2)
    hub = consortium.processes["hub"].pid
    (superlink,) = Path(f"/proc/{hub}/task/{hub}/children").read_text().split()
    consortium.kill("hub")
    assert api.status("hub")["state"] == "interrupted"
    consortium.serve(settings, out=())

    consortium.assert_same_as_simulation(settings)
    assert "waiting for east" in consortium.log("hub")
    assert "Not connected: cannot reach" in consortium.log("north")
    assert 14 <= consortium.log("east").count(": trained on") <= 16
    with suppress(FileNotFoundError):
        assert Path(f"/proc/{superlink}/cmdline").read_text() == ""


def test_run_survives_invalid_updates_slow_site_and_revocation(consortium):
    poison = (
        "from fedtemper.federation.client import Client; update = Client.update\n"
        "def poisoned(*a): reply, state = update(*a); reply.update['parameters'] /= 0; return reply, state\n"
        "Client.update = poisoned"
    )
    api.invite("hub", "west")
    shutil.copy("east.csv", "west.csv")
    consortium.serve({**SCAFFOLD, "rounds": 12, "timeout": 3, "quorum": 1})
    consortium.join("east", "north", "west", flags=["--least-sites", "2"])
    consortium.join("south", prelude=poison)
    wait_until(lambda: "the update of south is not finite" in consortium.log("hub"))
    api.revoke("hub", "south")
    consortium.processes["north"].send_signal(signal.SIGSTOP)
    consortium.wait_for_rounds(3)
    consortium.processes["north"].send_signal(signal.SIGCONT)

    assert consortium.exit_codes() == {"hub": 0, "east": 0, "north": 0, "west": 0, "south": 2}, (
        consortium.log("hub")
    )
    assert "going on without north" in consortium.log("hub")
    assert "has revoked it" in consortium.log("south")
    assert Run("run").result["rounds"] == 12
