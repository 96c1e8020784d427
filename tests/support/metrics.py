"""Reads the metrics that a pipeline serves, and the queries of the examples in conf/."""

import json
import re
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families
from ruamel.yaml import YAML

CONF = Path(__file__).parents[2] / "conf"
DASHBOARD = json.loads((CONF / "grafana-dashboard.json").read_text())


def samples(port):
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as answer:
        families = text_string_to_metric_families(answer.read().decode())
    return [sample for family in families for sample in family.samples]


def scrape(port):
    """By name, then by table, target or job, and by state."""

    def key(sample):
        labels = sample.labels | {"table": sample.labels.get("table") or sample.labels.get("target")}
        return sample.name.removeprefix("lakeflow_cdc_"), *filter(
            None, map(labels.get, ("table", "name", "state", "by"))
        )

    return {key(sample): sample.value for sample in samples(port)}


def example_queries():
    """Every query of the dashboard and of the alerts, each with the text that shows its labels."""
    alerts = YAML(typ="safe").load(CONF / "prometheus-alerts.yml")
    return [
        *((query["expr"], query["legendFormat"]) for panel in DASHBOARD["panels"] for query in panel["targets"]),
        *((variable["query"], "") for variable in DASHBOARD["templating"]["list"] if variable["type"] == "query"),
        *((rule["expr"], rule["annotations"]["summary"]) for group in alerts["groups"] for rule in group["rules"]),
    ]


def labels_used(query, legend):
    """The labels that a query selects or groups by, and that its legend shows."""
    grouped = ",".join(re.findall(r"\b(?:by|on) \(([^)]*)\)", query))
    selected = re.findall(r'(\w+)=~?"', query)
    return {*re.findall(r"\w+", grouped), *selected, *re.findall(r"{{ ?(?:\$labels\.)?(\w+) ?}}", legend)}
