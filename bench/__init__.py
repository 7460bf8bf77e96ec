"""Benchmarks of rowtensor beside its peers. Run ``python -m bench --help`` from the checkout."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
