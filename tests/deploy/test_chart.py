"""A real API server accepts the chart, under strict validation and the restricted pod standard."""

import json
import secrets
import ssl
import urllib.error
import urllib.request

import pytest
import yaml

from framelane_server.commands.serve import _config, create_parser
from framelane_server.common import hardware, memory_limits
from tests.deploy import programs
from tests.deploy.programs import (
    CHART,
    TOOLS,
    VALUES,
    get_only_object,
    render_chart,
    render_pod_spec,
    run_in_background,
    run_program,
)
from tests.support.harness import wait_until

trustme = pytest.importorskip("trustme")
pytestmark = programs.NEEDS_TOOLS

VARIANTS = ["default", *sorted(path.stem for path in VALUES.iterdir())]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The flags that connect kubectl and helm to a local API server."""
    directory, token = tmp_path_factory.mktemp("cluster"), secrets.token_hex()
    etcd_address, peer_address, address = (programs.find_free_address() for _ in range(3))
    authority, pem, config = trustme.CA(), directory / "server.pem", directory / "kubeconfig"
    authority.cert_pem.write_to_path(directory / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    (directory / "tokens").write_text(f"{token},test,test,system:masters\n")
    endpoint = {"server": f"https://{address}", "certificate-authority": "ca.pem"}
    settings = {
        "clusters": [{"name": "test", "cluster": endpoint}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    config.write_text(json.dumps(settings))
    etcd = run_in_background(
        directory,
        "etcd",
        f"--data-dir={directory / 'etcd'}",
        f"--listen-client-urls=http://{etcd_address}",
        f"--advertise-client-urls=http://{etcd_address}",
        f"--listen-peer-urls=http://{peer_address}",
    )
    api = run_in_background(
        directory,
        "kube-apiserver",
        f"--etcd-servers=http://{etcd_address}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={address.partition(':')[2]}",
        f"--tls-cert-file={pem}",
        f"--tls-private-key-file={pem}",
        f"--token-auth-file={directory / 'tokens'}",
        "--service-account-issuer=test",
        f"--service-account-key-file={pem}",
        f"--service-account-signing-key-file={pem}",
        "--service-cluster-ip-range=10.0.0.0/24",
    )
    with etcd as check_etcd, api as check_api:

        def is_ready():
            check_etcd()
            check_api()
            headers = {"Authorization": f"Bearer {token}"}
            request = urllib.request.Request(f"https://{address}/readyz", headers=headers)
            ssl_context = ssl.create_default_context(cafile=directory / "ca.pem")
            try:
                return urllib.request.urlopen(request, context=ssl_context).close() is None
            except urllib.error.HTTPError as error:
                error.close()
                return False
            except OSError:
                return False

        wait_until(is_ready, 180)
        options = f"--kubeconfig={config}", "--namespace=shop"
        run_kubectl(options, "create", "namespace", "shop")
        run_kubectl(options, "label", "ns", "shop", "pod-security.kubernetes.io/enforce=restricted")
        run_kubectl(options, "create", "serviceaccount", "default")
        run_kubectl(options, "create", "-f", TOOLS / "crds.json")
        run_kubectl(options, "wait", "--for=condition=Established", "crd", "--all")
        yield options


def run_kubectl(cluster, *arguments, **settings):
    return run_program("kubectl", *cluster, *arguments, **settings)


def dry_run_create(cluster, objects, **settings):
    arguments = "create", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-f", "-"
    return run_kubectl(cluster, *arguments, stdin_text=yaml.safe_dump_all(objects), **settings)


def build_pod(spec):
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "test"}, "spec": spec}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_api_server_accepts_each_variant_and_its_pod(cluster, variant):
    run_program("helm", "lint", "--strict", CHART, *programs.get_values_flags(variant))
    objects = [*render_chart(variant), build_pod(render_pod_spec(variant))]
    assert dry_run_create(cluster, objects).count("created") == len(objects)


@pytest.mark.parametrize("kind", ["Deployment", "ServiceMonitor", "PrometheusRule", "ScaledObject"])
def test_the_api_server_rejects_a_misspelt_field(cluster, kind):
    item = get_only_object(kind, render_chart("keda"))
    item["spec"]["selecter"] = {}
    assert 'unknown field "spec.selecter"' in dry_run_create(cluster, [item], expect_failure=True)


def test_a_release_installs_and_upgrades_through_every_variant(cluster):
    for variant in VARIANTS:
        run_program(
            "helm",
            *cluster,
            "upgrade",
            "--install",
            "live",
            CHART,
            *programs.get_values_flags(variant),
        )
    deployment = json.loads(
        run_kubectl(cluster, "get", "deployment", "live-framelane", "-o", "json")
    )
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    assert container["args"] == render_pod_spec(VARIANTS[-1])["containers"][0]["args"]


def build_runtime_pod():
    return build_pod(
        {key: programs.load_serving_runtime()[key] for key in ("containers", "volumes")}
    )


def test_the_api_server_accepts_the_serving_runtime_s_pod(cluster):
    assert dry_run_create(cluster, [build_runtime_pod()])


def test_the_defaults_fit_a_node_with_one_gpu_4_cores_and_16_gib(cluster, tmp_path):
    # The capacity that remains on such a node after system reservations and system pods.
    capacity = {"cpu": 3, "memory": "12Gi", "nvidia.com/gpu": 1, "pods": 10}
    node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "small"}}
    run_kubectl(
        cluster,
        "create",
        "-f",
        "-",
        stdin_text=json.dumps(node | {"status": {"capacity": capacity}}),
    )
    run_kubectl(cluster, "taint", "node", "small", "node.kubernetes.io/not-ready-")

    def is_schedulable(item):
        run_kubectl(cluster, "create", "-f", "-", stdin_text=json.dumps(item))
        status_query = "get", "pod", "test", "-o", "jsonpath={.status.conditions[0].status}"
        status = wait_until(lambda: assert_running() or run_kubectl(cluster, *status_query))
        run_kubectl(cluster, "delete", "pod", "test", "--force")
        return status == "True"

    options = cluster[0], "--secure-port=0", "--leader-elect=false"
    with run_in_background(tmp_path, "kube-scheduler", *options) as assert_running:
        assert not is_schedulable(
            build_pod(render_pod_spec("default", "--set", "settings.frontends=3"))
        )
        assert is_schedulable(build_pod(render_pod_spec("default")))
        assert is_schedulable(build_runtime_pod())
    assert get_only_object("Deployment", render_chart("default"))["spec"]["replicas"] == 1


@pytest.mark.parametrize(
    ("setting", "request_mib", "limit_mib"),
    [
        ("replicas=3", 2 * 3400 + 5376, 16 * 3400 + 5376),
        ("maxFrontends=4", 2 * 3400 + 5376, 4 * 3400 + 5376),
        ("gpus=0", 3400 + 5376, 3400 + 5376),
        ("settings.frontends=0", 3400 + 5376, 3400 + 5376),
        ("settings.frontends=8", 8 * 3400 + 5376, 8 * 3400 + 5376),
        ("settings.http-port=8000", 2 * (3400 + 1544) + 5376, 16 * (3400 + 1544) + 5376),
        ("frontendMemoryMib=13000", 2 * 13000 + 5376, 16 * 13000 + 5376),
        ("gpus=2,deviceMemoryMib=8000", 2 * 3400 + 2 * 8000, 32 * 3400 + 2 * 8000),
        ("resources.limits.memory=100Mi", None, 100),
    ],
)
def test_the_memory_is_derived_from_the_settings(setting, request_mib, limit_mib):
    (container,) = render_pod_spec("default", "--set", setting)["containers"]
    assert container["resources"]["requests"].get("memory") == (request_mib and f"{request_mib}Mi")
    assert container["resources"]["limits"]["memory"] == f"{limit_mib}Mi"


def derive_server_config(container, arguments):
    """Return the server's config in `container`, and check that it fits the memory limit."""
    memory_mib = int(container["resources"]["limits"]["memory"].removesuffix("Mi"))
    options = vars(create_parser().parse_args(arguments))
    del options["models"]
    config, _ = _config(options, memory_mib)
    assert memory_limits.estimate_worst_case_mib(config) <= memory_mib
    assert config.receive_window_kib == 512
    return config


@pytest.mark.parametrize(
    ("setting", "request_mib", "megapixels"),
    [
        ("replicas=1", 128, 60),
        ("gpus=0,settings.frontends=0", 128, 60),
        ("settings.frontends=8", 128, 60),
        ("settings.http-port=8000", 128, 60),
        ("gpus=2,deviceMemoryMib=8000", 128, 60),
        ("frontendMemoryMib=13000", 1024, 200),
        ("frontendMemoryMib=13000,settings.frontends=1", 1024, 200),
    ],
)
def test_the_server_derives_the_documented_limits_in_the_pod(setting, request_mib, megapixels):
    (container,) = render_pod_spec("default", "--set", setting)["containers"]
    config = derive_server_config(container, container["args"][1:])
    assert (config.max_request_mib, config.max_pixels) == (request_mib, megapixels * 10**6)


@pytest.mark.parametrize(("core_count", "frontend_count"), [(4, 2), (16, 12), (32, 16)])
def test_a_pod_has_as_many_front_ends_as_the_default_flags(monkeypatch, core_count, frontend_count):
    monkeypatch.setattr(hardware, "count_usable_cores", lambda: core_count)
    (container,) = render_pod_spec("default")["containers"]
    configs = [derive_server_config(container, container["args"][1:])]
    (container,) = programs.load_serving_runtime()["containers"]
    assert int(container["resources"]["limits"]["cpu"]) >= core_count
    for variable in container["env"]:
        monkeypatch.setenv(variable["name"], variable["value"])
    configs.append(derive_server_config(container, ["--device=cuda"]))
    for config in configs:
        assert config.frontends == hardware.get_default_frontend_count(1) == frontend_count
        assert (config.max_request_mib, config.max_pixels) == (128, 60_000_000)


def test_the_serving_runtime_allows_the_chart_s_startup_time():
    startup_seconds = yaml.safe_load((CHART / "values.yaml").read_text())["startupSeconds"]
    annotations = programs.load_serving_runtime()["annotations"]
    assert annotations["serving.knative.dev/progress-deadline"] == f"{startup_seconds}s"


def test_the_serving_runtime_has_the_chart_s_memory_limit_for_its_settings():
    (runtime,) = programs.load_serving_runtime()["containers"]
    settings = [
        f"--set=settings.{name.lower().replace('_', '-')}={item['value']}"
        for item in runtime["env"]
        if (name := item["name"].partition("FRAMELANE_")[2])
    ]
    (chart_container,) = render_pod_spec("default", *settings)["containers"]
    assert (
        runtime["resources"]["limits"]["memory"] == chart_container["resources"]["limits"]["memory"]
    )


def test_the_grace_period_exceeds_the_drain():
    spec = render_pod_spec("default", "--set", "settings.drain-seconds=100")
    assert "--drain-seconds=100" in spec["containers"][0]["args"]
    assert spec["terminationGracePeriodSeconds"] == 130


@pytest.mark.parametrize(
    ("setting", "fields"),
    [
        ("secrets.tls=,secrets.clientCa=", {"authorization"}),
        ("secrets.tokens=", {"scheme", "tlsConfig"}),
        ("settings.public-metrics=true,secrets.scraper=", set()),
    ],
)
def test_the_service_monitor_sends_only_the_required_credentials(setting, fields):
    monitor = get_only_object("ServiceMonitor", render_chart("secure", "--set", setting))
    (endpoint,) = monitor["spec"]["endpoints"]
    assert endpoint.keys() == {"port", "interval", *fields}


def test_an_empty_list_of_peers_allows_no_ingress():
    arguments = "--set-json", "networkPolicy.clients=[]"
    policy = get_only_object("NetworkPolicy", render_chart("secure", *arguments))
    assert not policy["spec"]["ingress"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("secrets.token=my-secret", "token"),
        ("replicaCount=3", "replicaCount"),
        ("settings.max-pixels=many", "max-pixels"),
        ("secrets.clientCa=authority", "needs secrets.tls"),
        ("secrets.tokens=my-secret,monitoring.serviceMonitor=true", "needs secrets.scraper"),
        ("autoscaling.with=keda", "needs autoscaling.prometheusUrl"),
    ],
)
def test_an_invalid_value_is_named_in_the_error(setting, message):
    assert message in run_program("helm", "template", CHART, "--set", setting, expect_failure=True)
