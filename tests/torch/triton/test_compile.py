"""Every kernel compiles for the cards that we support. The interpreter accepts code that would not."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("torch")
pytest.importorskip("triton")

pytestmark = pytest.mark.cpu_backend  # It has its own process, so once is enough.


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(capability, pytestconfig, tmp_path):
    command = sys.executable, "-m", "tests.torch.triton.compile_kernels", str(capability)
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath, env=variables)
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]

    sources = (pytestconfig.rootpath / "sparse_grad/torch/_backend/triton").glob("*.py")
    declared = {
        text.partition("(")[0] for path in sources for text in path.read_text().split("@kernel\ndef ")[1:]
    }
    assert {kernel["name"] for kernel in kernels} == declared
    for kernel in kernels:
        assert (kernel["target"], kernel["atomics"]) == (f"sm_{capability}", False)
        assert kernel["asserts"] == (kernel["name"] in ("_read", "_pool", "_write_keys"))
