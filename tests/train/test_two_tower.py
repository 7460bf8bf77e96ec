import subprocess
import sys

from examples import two_tower
from tests.train.runs import ROOT


def test_the_example_learns_and_resumes_with_the_same_bits(tmp_path):
    straight, resumed = tmp_path / "straight", tmp_path / "resumed"
    model = two_tower.train(150, straight)
    assert len(model.parameters()) == 3  # the item table once, and the projection's weight and bias
    assert two_tower.recall(model) > 0.8

    two_tower.train(70, resumed)
    command = [sys.executable, "-m", "examples.two_tower", "--steps", "150", "--checkpoint", resumed]
    output = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    assert "resuming after step 70" in output
    assert resumed.read_bytes() == straight.read_bytes()
