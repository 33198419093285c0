"""Prints the CustomResourceDefinitions that an API server needs to validate the chart's objects.

cloudcoil's models are generated from each project's definitions. This reverses that conversion.
"""

import json

from cloudcoil.models.keda.v1alpha1 import ScaledObject
from cloudcoil.models.prometheus_operator.v1 import PrometheusRule, ServiceMonitor

COPIED_KEYWORDS = ("type", "enum", "required", "pattern", "minimum", "maximum", "minLength")


def convert_to_structural_schema(schema, definitions):
    if "$ref" in schema:
        return convert_to_structural_schema(
            definitions[schema["$ref"].rpartition("/")[2]], definitions
        )
    if "anyOf" in schema:
        choices = [choice for choice in schema["anyOf"] if choice.get("type") != "null"]
        if len(choices) > 1:
            return {"x-kubernetes-int-or-string": True}
        return convert_to_structural_schema(choices[0], definitions)
    result = {key: schema[key] for key in COPIED_KEYWORDS if key in schema}
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            result[key] = convert_to_structural_schema(schema[key], definitions)
    if "properties" in schema:
        result["properties"] = {
            name: convert_to_structural_schema(field, definitions)
            for name, field in schema["properties"].items()
        }
    return result


def build_definition(model):
    group, version = model.model_fields["api_version"].default.split("/")
    kind, model_schema = model.__name__, model.model_json_schema(by_alias=True)
    spec = convert_to_structural_schema(model_schema["properties"]["spec"], model_schema["$defs"])
    schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


if __name__ == "__main__":
    items = [build_definition(model) for model in (ScaledObject, PrometheusRule, ServiceMonitor)]
    print(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
