"""A real Prometheus scrapes a server under load, and evaluates every query in deploy/."""

import contextlib
import io
import json
import math
import re
import urllib.parse
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml
from PIL import Image

from framelane import Client
from tests.deploy import programs
from tests.deploy.programs import CHART, DEPLOY, get_only_object, render_chart, run_program
from tests.support import fake_nvml
from tests.support.harness import Server, wait_until

trustme = pytest.importorskip("trustme")
pytestmark = programs.NEEDS_TOOLS

ALERTS = CHART / "files" / "alerts.yaml"
# The labels that Prometheus adds for the chart's ServiceMonitor.
TARGET_LABELS = {"namespace": "shop", "service": "vision-framelane-headless", "pod": "vision-0"}


@pytest.fixture(scope="module")
def monitored_server(echo, device, tmp_path_factory):
    env = fake_nvml.create_environment(tmp_path_factory.mktemp("nvml")) if device == "cpu" else {}
    with Server(echo, "--frontends", 2, "--triton-metrics", device=device, env=env) as server:
        yield server


@contextlib.contextmanager
def run_prometheus(directory, server, **scrape):
    """Run Prometheus with Compose's configuration. Yield a function that evaluates a query."""
    address = programs.find_free_address()
    config = yaml.safe_load((DEPLOY / "compose" / "prometheus.yaml").read_text())
    config["global"] = dict.fromkeys(config["global"], "1s")
    targets = [{"targets": [server.http_address], "labels": TARGET_LABELS}]
    config["scrape_configs"][0].update(scrape, static_configs=targets)
    (directory / "config").write_text(json.dumps(config))
    (directory / config["rule_files"][0]).symlink_to(ALERTS)
    options = f"--config.file={directory / 'config'}", f"--storage.tsdb.path={directory / 'data'}"
    with programs.run_in_background(
        directory, "prometheus", *options, f"--web.listen-address={address}"
    ) as assert_running:

        def run_query(query):
            url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
            with urllib.request.urlopen(url) as response:
                return [float(item["value"][1]) for item in json.load(response)["data"]["result"]]

        def is_scraping():
            assert_running()
            log = (directory / "prometheus.log").read_text()
            return "ready to receive" in log and run_query("up") == [1]

        wait_until(is_scraping)
        yield run_query


@pytest.fixture(scope="module")
def run_query(monitored_server, tmp_path_factory):
    with run_prometheus(tmp_path_factory.mktemp("prometheus"), monitored_server) as run_query:
        yield run_query


@pytest.fixture(scope="module")
def client_counts(monitored_server, run_query):
    """The client's counts of calls and images, after a load that spans several scrapes."""
    file = io.BytesIO()
    Image.new("RGB", (64, 48), "teal").save(file, "JPEG")
    counts = Counter()
    with Client(monitored_server.address) as client, ThreadPoolExecutor(8) as pool:

        def send_request(index):
            return client.infer([file.getvalue()] * 3 + [b"not an image"] * (index % 5 == 0))

        def run_load():
            for results in pool.map(send_request, range(40)):
                counts.update(["calls", *("invalid" if r.error else "valid" for r in results)])
            return run_query("changes(framelane_batch_size_count[1m]) >= 3")

        wait_until(run_load)
    end_time = run_query("time() + 0 * up")[0]
    wait_until(lambda: run_query(f"timestamp(up) > {end_time}"))
    return counts


def test_metrics_equal_the_client_s(client_counts, run_query):
    calls, valid, invalid = client_counts["calls"], client_counts["valid"], client_counts["invalid"]
    expected = {
        'framelane_requests_total{method="Infer", model="echo", status="OK"}': calls,
        'framelane_request_seconds_count{model="echo"}': calls,
        'framelane_frames_total{model="echo", status="OK"}': valid,
        'framelane_frames_total{model="echo", status="INVALID_ARGUMENT"}': invalid,
        "framelane_decoded_frames_total": valid,
        "framelane_batch_size_sum": valid,
        'nv_inference_count{model="echo", version="1"}': valid,
        "nv_inference_request_success": calls - invalid,
        'nv_inference_request_failure{reason="OTHER"}': invalid,
    }
    assert min(calls, valid, invalid) > 0
    assert {query: sum(run_query(query)) for query in expected} == expected


def test_every_dashboard_query_returns_data(client_counts, run_query):
    dashboard = json.loads((CHART / "files" / "dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    variables = {"__rate_interval": "1m"}
    for variable in dashboard["templating"]["list"][1:]:
        variables[variable["name"]] = variable["allValue"]
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        queries.append(series.removesuffix("}") + f', {label}!=""}}' if "{" in series else series)
    for query in queries:
        values = run_query(re.sub(r"\$(\w+)", lambda match: variables[match[1]], query))
        assert values, query
        assert all(map(math.isfinite, values)), query


def test_both_autoscalers_read_the_mean_queue_time(client_counts, run_query):
    (trigger,) = get_only_object("ScaledObject", render_chart("keda"))["spec"]["triggers"]
    adapter = yaml.safe_load((DEPLOY / "helm" / "prometheus-adapter.yaml").read_text())
    (rule,) = adapter["rules"]["custom"]
    (metric,) = get_only_object("HorizontalPodAutoscaler", render_chart("hpa"))["spec"]["metrics"]
    assert metric["pods"]["metric"]["name"] == rule["name"]["as"]
    assert run_query(rule["seriesQuery"])
    pod_query = rule["metricsQuery"].replace("<<.GroupBy>>", "pod")
    pod_query = pod_query.replace("<<.LabelMatchers>>", 'namespace="shop", pod=~"vision-0"')
    ratio = f"({trigger['metadata']['query']}) / sum({pod_query})"
    assert run_query(ratio) == [pytest.approx(1000)]


def test_alerts_name_real_metrics_and_do_not_fire_on_a_healthy_server(client_counts, run_query):
    for name in set(re.findall(r"framelane_\w+", ALERTS.read_text())):
        assert run_query(name), name
    assert run_query("ALERTS") == []


def test_the_service_monitor_s_settings_pass_mutual_tls_and_tokens(tiny, tmp_path):
    authority, secret = trustme.CA(), tmp_path / "scraper"
    secret.mkdir()
    client_identity = authority.issue_cert("prometheus")
    client_identity.cert_chain_pems[0].write_to_path(secret / "tls.crt")
    client_identity.private_key_pem.write_to_path(secret / "tls.key")
    authority.cert_pem.write_to_path(secret / "ca.crt")
    (secret / "token").write_text("for-prometheus")
    identity = authority.issue_cert("vision-framelane-headless.shop")
    identity.private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "server.pem")

    def get_secret_path(selector):
        return str(tmp_path / selector["name"] / selector["key"])

    # Translate the endpoint as the Prometheus Operator does.
    (endpoint,) = get_only_object("ServiceMonitor", render_chart("secure"))["spec"]["endpoints"]
    tls = endpoint["tlsConfig"]
    scrape = {
        "scheme": endpoint["scheme"],
        "authorization": {
            "credentials_file": get_secret_path(endpoint["authorization"]["credentials"])
        },
        "tls_config": {
            "server_name": tls["serverName"],
            "ca_file": get_secret_path(tls["ca"]["secret"]),
            "cert_file": get_secret_path(tls["cert"]["secret"]),
            "key_file": get_secret_path(tls["keySecret"]),
        },
    }
    flags = ["--tls-cert", pem, "--tls-key", pem, "--tls-client-ca", secret / "ca.crt"]
    with (
        Server(tiny, *flags, "--token-file", secret / "token") as server,
        run_prometheus(tmp_path, server, **scrape) as run_query,
    ):
        assert run_query("framelane_ready") == [1]


def test_promtool_tests_every_alert():
    tests = Path(__file__).with_name("alerts_test.yaml")
    assert "SUCCESS" in run_program("promtool", "test", "rules", tests)
    rules = get_only_object("PrometheusRule", render_chart("keda"))["spec"]["groups"][0]["rules"]
    tested = set(re.findall(r"alertname: (\w+)", tests.read_text()))
    assert {rule["alert"] for rule in rules} == tested


def test_promtool_accepts_the_native_metrics(monitored_server, client_counts):
    native_metrics = monitored_server.get_http("/metrics")[1].partition("# HELP nv_")[0]
    assert run_program("promtool", "check", "metrics", stdin_text=native_metrics) == ""
