"""The command line and the report of a benchmark that is made of parts. A part is a generator of figures."""

import argparse
import traceback


def parser_of(description, parts):
    def part(name):
        if name not in parts:
            raise argparse.ArgumentTypeError(f"there is no part {name}; choose from {', '.join(parts)}")
        return name

    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--format", choices=["delta", "iceberg"], default="delta")
    parser.add_argument("parts", nargs="*", type=part, metavar="PART", help=f"all, or some of: {', '.join(parts)}")
    return parser


def run(parts, chosen, bench):
    """Runs the chosen parts, or all, in the order of `parts`. Returns whether they all met their goals."""
    met = [_report(bench, name, part) for name, part in parts.items() if name in (chosen or parts)]
    return all(met)


def _report(bench, name, part):
    """A part that fails does not cost the others their run."""
    met = True
    try:
        for figure in part(bench):
            print(f"{bench.format}, {name}: {figure}", flush=True)
            met &= not figure.is_missed
    except (Exception, SystemExit):
        print(f"{bench.format}, {name}: FAILED\n{traceback.format_exc()}", flush=True)
        return False
    return met
