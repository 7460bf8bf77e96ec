"""Train every model of the frameworks with `enable` and without, and count the outcomes."""

import argparse
import functools
import gc
import importlib
import logging
import re
import sys
import traceback
import warnings
from collections import Counter, defaultdict

from tests.torch.frameworks.comparison import TOLERANCE, differences, gaps, run

FRAMEWORKS = "recbole", "pykeen", "deepctr", "transformers"
BROKEN, SAME, NOISY, DIFFERENT, CRASHED = OUTCOMES = (
    "broken in stock PyTorch",
    "same weights",
    "same within stock's noise",
    "DIFFERENT",
    "BROKEN UNDER enable",
)
ALL, SOME, NONE, NO_TABLES = SHARES = "all sparse", "some sparse", "none sparse", "no tables"
PENALIZED = "with a penalty that leaves one pass"
UNUSED = "it has had no gradient yet"  # Many models build tables that they never read. Those don't count.


def compare(train):
    """Return the outcome, a remark on it, and the report's word on each table if both runs ended."""
    try:
        stock = run(train)
    except (Exception, SystemExit) as error:  # RecBole exits with status 0 on some settings.
        return BROKEN, repr(error), None
    try:
        enabled = run(train, enabled=True)
    except Exception as error:
        traceback.print_exc()
        return CRASHED, repr(error), None
    unexplained = differences(train, stock, enabled)
    reasons = [reason for reason in enabled.report.values() if reason != UNUSED]
    name, gap = max((unexplained or gaps(stock, enabled)).items(), key=lambda item: item[1])
    if gap <= TOLERANCE:
        return SAME, f"{gap:.0e}", reasons
    return DIFFERENT if unexplained else NOISY, f"{gap:.0e} in {name}", reasons


def sparse_share(reasons):
    if "sparse" in reasons:
        return ALL if set(reasons) == {"sparse"} else SOME
    return NONE if reasons else NO_TABLES


def survey(framework, names):
    """Yield a group, a model's name and a way to train it. Each variant of the settings is a group."""
    module = importlib.import_module(f"tests.torch.frameworks.{framework}_models")
    gc.freeze()  # PyKEEN collects garbage in every epoch, and the imports have made many objects.
    variants = {"": (module.MODELS, {})} | getattr(module, "VARIANTS", {})
    for variant, (models, settings) in variants.items():
        for name in models:
            if not names or name in names:
                yield (
                    f"{framework} {variant}".strip(),
                    name,
                    functools.partial(module.train, name, **settings),
                )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", nargs="?", choices=FRAMEWORKS, help="by default, all")
    parser.add_argument("models", nargs="*", help="by default, all")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    counts, dense = defaultdict(Counter), defaultdict(set)
    for framework in [arguments.framework] if arguments.framework else FRAMEWORKS:
        for group, name, train in survey(framework, arguments.models):
            outcome, remark, reasons = compare(train)
            counts[group].update(["models", outcome])
            line = f"{group} {name}: {outcome} ({remark})"
            if reasons is not None:
                counts[group][sparse_share(reasons)] += 1
                counts[group][PENALIZED] += any("its norm is in the loss" in reason for reason in reasons)
                line += f"; {reasons.count('sparse')} of {len(reasons)} tables sparse"
                for reason in set(reasons) - {"sparse"}:
                    dense[framework, re.sub(r"\S*site-packages/", "", reason)].add(name)
            print(line, flush=True)
    if not counts:
        parser.error(f"{arguments.framework} has none of the models {arguments.models}")

    print("\nWhy tables are dense:")
    for (framework, reason), names in sorted(dense.items(), key=lambda item: (-len(item[1]), item[0])):
        print(f"{len(names):4}  {reason} ({framework}: {', '.join(sorted(names))})")
    print()
    for group, count in counts.items():
        print(f"{group}: {count['models'] - count[BROKEN]} of {count['models']} run")
        for keys in OUTCOMES, (*SHARES, PENALIZED):
            print("   ", ", ".join(f"{count[key]} {key}" for key in keys if count[key]))
    return any(count[DIFFERENT] or count[CRASHED] for count in counts.values())


if __name__ == "__main__":
    sys.exit(main())
