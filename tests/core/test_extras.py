import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("package", "version", "needed"),
    [
        *((package, "2.7.1+cu126", "2.8") for package in ("kernels", "comms", "checkpoint", "embedding", "graph")),
        ("parallel", "2.10.0a0+git1234", "2.11"),
    ],
)
def test_a_package_names_the_torch_that_it_needs(package, version, needed):
    code = f"import sys, types; sys.modules['torch'] = types.SimpleNamespace(__version__={version!r}); "
    done = subprocess.run([sys.executable, "-c", f"{code} import rankwise.{package}"], capture_output=True, text=True)
    assert f"rankwise.{package} needs torch {needed} or later, and this is {version}." in done.stderr
