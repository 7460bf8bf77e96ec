"""The `sparse-grad` command: its arguments and exit statuses. `recsys` does the work."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from rowtensor import __version__

_EXAMPLES = """examples:
  sparse-grad demo
  sparse-grad train ratings.csv --out films.model
  sparse-grad recommend films.model --user 42 -n 5
  sparse-grad evaluate films.model new_ratings.csv --json
"""
_TRAIN = """Train a model on FILE and report how good it is.

With --test, it trains on all of FILE and is scored on the test file. Without, every fifth
row is held out to score it, and --out then saves a model trained again on all rows.
Training stops early on a validation part of the training rows, never on the scored rows."""
_TRAIN_EXAMPLES = """examples:
  sparse-grad train ratings.csv --out films.model --plot curve.png
  sparse-grad train plays.tsv.gz --model bpr --user listener --item song
  sparse-grad train monday.parquet --model dlrm --test tuesday.parquet --label bought --json
  mpiexec -n 4 sparse-grad train clicks.csv --model fm --out clicks.model
"""
_FILE = "CSV (comma, semicolon, tab, '::' or '|') or Parquet, gzipped or not"


def _add_file_options(parser: argparse.ArgumentParser, features: bool) -> None:
    group = parser.add_argument_group(
        "columns", "Usual names are recognised. A COLUMN is a name or a position counted from 1."
    )
    for role, meaning in (
        ("user", "the user ids (mf, bpr)"),
        ("item", "the item ids (mf, bpr)"),
        ("rating", "the ratings (mf)"),
        ("label", "the labels, 0 or 1 (fm, dlrm)"),
    ):
        group.add_argument(f"--{role}", metavar="COLUMN", help=meaning)
    for kind, meaning in (
        ("categorical", "features that hold categories, even as numbers"),
        ("numeric", "features that hold amounts"),
        ("ignore", "columns that are no features"),
    )[: 3 * features]:
        group.add_argument(
            f"--{kind}",
            metavar="COLUMN,...",
            action="extend",
            type=lambda names: [name.strip() for name in names.split(",")],
            help=f"{meaning} (fm, dlrm)",
        )
    group = parser.add_argument_group("file format", "Found from the file unless given.")
    group.add_argument(
        "--separator",
        type=lambda text: "\t" if text in ("tab", "\\t") else text,
        help="such as ';', ' ' or tab",
    )
    group.add_argument(
        "--header", action=argparse.BooleanOptionalAction, help="whether a row names the columns"
    )
    group.add_argument("--encoding", help="such as utf-8 or cp1251")
    group.add_argument("--decimal", choices=".,", metavar="MARK", help="the decimal mark, '.' or ','")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sparse-grad",
        description="Train a recommender on a file of ratings or clicks, and use it.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")

    def command(name: str, summary: str, examples: str, details: str = "") -> argparse.ArgumentParser:
        parser = commands.add_parser(
            name,
            help=summary,
            description=details or f"{summary[0].upper()}{summary[1:]}.",
            epilog=examples if "\n" in examples else f"example:\n  sparse-grad {name} {examples}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        parser.add_argument("--json", action="store_true", help="print one JSON object")
        return parser

    demo = command("demo", "train on 100,004 MovieLens ratings and recommend films", "--user 15")
    demo.add_argument("--user", metavar="ID", default="15", help="whose films to show (default: %(default)s)")

    train = command("train", "train a model on a file and report how good it is", _TRAIN_EXAMPLES, _TRAIN)
    train.add_argument("file", metavar="FILE", help=_FILE)
    train.add_argument(
        "--model",
        choices=("mf", "bpr", "fm", "dlrm"),
        help="mf for ratings, bpr for who met what, fm or dlrm for clicks (default: mf if there is a rating "
        "column, else fm if there is a label, else bpr)",
    )
    train.add_argument("--test", metavar="FILE", help="score on this file, not on every fifth row")
    train.add_argument("--out", metavar="MODEL", help="save the model here")
    train.add_argument("--plot", metavar="FILE", help="draw the learning curve (.png, .svg, .pdf)")
    train.add_argument("--seed", metavar="N", type=int, help="fixes the result (default: 0)")
    train.add_argument("--epochs", metavar="N", type=int, help="train this long instead of stopping early")
    train.add_argument("--dim", metavar="N", type=int, help="the width of the embeddings")
    train.add_argument("--lr", metavar="RATE", type=float, help="their learning rate")
    train.add_argument("--batch-size", metavar="N", type=int, help="the most rows in one step")
    _add_file_options(train, features=True)

    evaluate = command("evaluate", "score a saved model on a file", "films.model new_ratings.csv")
    evaluate.add_argument("model", metavar="MODEL", help="a file written by train --out")
    evaluate.add_argument("file", metavar="FILE", help=_FILE)
    _add_file_options(evaluate, features=False)

    recommend = command(
        "recommend", "list a user's best items, or those like an item", "films.model --user 42"
    )
    recommend.add_argument("model", metavar="MODEL", help="an mf or bpr model written by train --out")
    subject = recommend.add_mutually_exclusive_group(required=True)
    subject.add_argument("--user", metavar="ID", help="list the best items that this user has not met")
    subject.add_argument("--item", metavar="ID", help="list the items most like this one")
    recommend.add_argument("-n", type=int, default=10, help="how many (default: %(default)s)")
    return parser


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return f"out of memory. {error}" if isinstance(error, MemoryError) else str(error)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 0, 2 for bad input or a missing extra, 130 after Ctrl-C."""
    arguments = _parser().parse_args(argv)
    try:
        from .recsys._commands import run  # only now, so that --help is quick and needs no extra

        run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OverflowError, OSError, ModuleNotFoundError, MemoryError) as error:
        print(f"sparse-grad: error: {_explain(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("sparse-grad: interrupted", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
