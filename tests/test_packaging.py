"""What the package and its deployment files promise to those who install them."""

import tomllib
from pathlib import Path

import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]


def test_ci_runs_on_every_lower_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for_users = extras.keys() - {"test", "test-base", "lint"}
    groups = [project["dependencies"], *(extras[name] for name in for_users)]
    pins = {}
    for name in ("constraints.txt", "constraints-lowest.txt"):  # Only the first has the frameworks.
        lines = (ROOT / name).read_text().splitlines()
        pins |= dict(line.split("==") for line in lines if not line.startswith("#"))
    for requirement in (Requirement(text) for group in groups for text in group):
        if requirement.name != "tercet":
            [bound] = [each.version for each in requirement.specifier if each.operator == ">="]
            pin = pins[canonicalize_name(requirement.name)]
            assert Version(pin) == Version(bound), f"{requirement}: run .ci/pin-lowest"


def test_kserve_takes_onnx_models_and_keeps_the_pod_from_knative():
    runtime, service = yaml.safe_load_all((ROOT / "docs/deploy/kserve.yaml").read_text())
    formats = {each["name"]: each["version"] for each in runtime["spec"]["supportedModelFormats"]}
    assert formats == {"triton": "2", "onnx": "1"}  # As KServe's own Triton runtime has them.
    assert service["metadata"]["annotations"]["serving.kserve.io/deploymentMode"] == "Standard"
