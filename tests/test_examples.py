"""The examples and the deployment files. test_with_faults.py is run beside the simulator's tests."""

import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import yaml

from creche.cli.flags import values_for
from creche.cli.serve import serve
from creche.engine.ipc.children import EXIT_TIMEOUT_S
from creche.engine.options import Options
from creche.http.options import ServerOptions
from creche.http.server import FAREWELL_S
from support.servers import metric

ROOT = Path(__file__).parents[1]


def output_of(name):
    return subprocess.run(
        [sys.executable, ROOT / "examples" / name], capture_output=True, text=True, check=True
    ).stdout


@pytest.mark.model
def test_the_python_example_runs_with_no_main_guard():
    output = output_of("generate.py")
    assert output.startswith("Once upon a time, ")
    assert output.endswith("Requests left: 0\n")


@pytest.mark.model
def test_the_blocking_example_generates_streams_and_gets_a_call():
    first, second, *_, call, last = output_of("blocking.py").splitlines()
    assert first.startswith("'Once upon a time, ") and "Paris" in second
    assert (call, last) == ("The model calls get_weather with {'city': 'Paris'}", "Requests left: 0")


@pytest.mark.model
def test_the_race_cancels_its_loser():
    output = output_of("race.py")
    assert re.findall(r"^(\w+) after \d+ tokens: (\w+)", output, re.M) == [
        ("finished", "What"),
        ("cancelled", "Tell"),
    ]
    assert "Paris" in output and output.endswith("Requests left: 0\n")


@pytest.mark.model
def test_the_json_example_fits_its_schema():
    assert list(json.loads(output_of("json_output.py"))) == ["name", "continent", "population"]


@pytest.mark.model
def test_the_locust_file_asks_and_hangs_up(real_server, tmp_path):
    def num_cancelled():
        return metric(
            httpx.get(f"{real_server.url}/metrics").text, "creche:requests_total", outcome="cancelled"
        )

    before = num_cancelled()
    flags = f"--headless -u 2 -r 2 -t 2s --stop-timeout 120 -H {real_server.url} --csv {tmp_path}/run"
    subprocess.run(
        [sys.executable, "-m", "locust", "-f", ROOT / "examples/locustfile.py", *flags.split()],
        cwd=tmp_path,
        check=True,
    )
    with open(tmp_path / "run_stats.csv") as file:
        assert {row["Failure Count"] for row in csv.DictReader(file)} == {"0"}
    assert num_cancelled() > before


def options_of(args):
    assert args[0] == "serve"
    values = serve.make_context("serve", args[1:]).params
    Options(**values_for(Options, values))
    return ServerOptions(**values_for(ServerOptions, values))


def test_the_images_command_serves_on_the_port_that_it_exposes():
    text = (ROOT / "Dockerfile").read_text()
    options = options_of(json.loads(re.search("^CMD (.*)", text, re.M)[1]))
    assert (options.host, f"EXPOSE {options.port}\n" in text) == ("0.0.0.0", True)


@pytest.mark.parametrize("name", ["kubernetes.yaml", "kubernetes-ray.yaml"])
def test_a_manifests_probes_and_grace_period_fit_its_flags(name):
    pod = next(yaml.safe_load_all((ROOT / "deploy" / name).read_text()))["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    options = options_of(container["args"])
    assert (options.host, container["ports"]) == ("0.0.0.0", [{"name": "http", "containerPort": options.port}])
    assert container["livenessProbe"]["httpGet"] == {"path": "/health", "port": "http"}
    assert container["readinessProbe"]["httpGet"] == {"path": "/ready", "port": "http"}
    _, pause_s = container["lifecycle"]["preStop"]["exec"]["command"]
    assert (
        pod["terminationGracePeriodSeconds"]
        > int(pause_s) + options.shutdown_timeout + EXIT_TIMEOUT_S + FAREWELL_S
    )


def test_every_source_file_that_the_docs_name_exists():
    sources = [f"/{path.relative_to(ROOT)}" for path in ROOT.glob("[!.]*/**/*.py")]
    named = {
        name for page in ROOT.glob("docs/*.md") for name in re.findall(r"`([\w/]+\.py)`", page.read_text())
    }
    assert len(named) > 30
    assert [name for name in named if not any(source.endswith(f"/{name}") for source in sources)] == []
