import csv
import re
import runpy
import sys
from pathlib import Path

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/online_clicks.py"))


def test_the_online_click_model_learns_and_resumes(tmp_path, monkeypatch, capsys):
    rows = list(EXAMPLE["made_up_rows"](4000))
    with open(tmp_path / "rows.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)

    def losses(checkpoint, *options):
        arguments = [
            tmp_path / "rows.csv",
            "--checkpoint",
            tmp_path / checkpoint,
            "--max-rows=3000",
            *options,
        ]
        monkeypatch.setattr(sys, "argv", ["online_clicks.py", *map(str, arguments)])
        EXAMPLE["main"]()
        return [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]

    losses("whole")
    (first,), (second,) = losses("parts", "--rows=1000"), losses("parts")
    assert second < first - 0.02 < 0.68
    assert (tmp_path / "parts").read_bytes() == (tmp_path / "whole").read_bytes()
