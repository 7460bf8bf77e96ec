import csv
import re
import runpy
import sys
from pathlib import Path

import sparse_grad as sg

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/online_clicks.py"))


def write(path, rows):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def test_only_rows_that_were_learned_are_skipped(tmp_path, monkeypatch):
    rows, path, checkpoint = list(EXAMPLE["made_up_rows"](768)), tmp_path / "rows.csv", tmp_path / "model"
    monkeypatch.setattr(sys, "argv", ["online_clicks.py", str(path), "--checkpoint", str(checkpoint)])
    # Today's file, the same again, with rows appended, and tomorrow's under its name.
    for start, stop, steps in [(0, 256, 2), (0, 256, 2), (0, 384, 3), (384, 768, 6)]:
        write(path, rows[start:stop])
        EXAMPLE["main"]()
        sg.load(checkpoint, step=(saved := {}))
        assert saved["steps"] == steps


def test_the_online_click_model_learns_and_resumes(tmp_path, monkeypatch, capsys):
    write(tmp_path / "rows.csv", list(EXAMPLE["made_up_rows"](4000)))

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
