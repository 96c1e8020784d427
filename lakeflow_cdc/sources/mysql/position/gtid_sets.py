"""Sets of transactions, by their GTIDs."""

from collections import defaultdict

Ranges = dict[str, list[tuple[int, int]]]  # by a server's UUID and tag, or by a domain of MariaDB


def read_gtids(text: str, by_server: bool = False) -> Ranges:
    """Parse a GTID set. `by_server` separates MariaDB's transactions to which two servers gave the same number."""
    ranges: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
    for part in filter(None, "".join(text.lower().split()).strip("[]").split(",")):
        origin, *spans = part.split(":")
        if not spans:  # a MariaDB GTID stands for its whole domain up to that number
            ranges["-".join(part.split("-")[: 1 + by_server])].append((1, int(part.split("-")[2])))
        tag = ""
        for span in spans:
            if span[0].isdigit():
                ranges[f"{origin}:{tag}"].append((int(span.split("-")[0]), int(span.split("-")[-1])))
            else:
                tag = span
    return ranges


def covers(whole: Ranges, part: Ranges) -> bool:
    """Return whether `whole` has every transaction of `part`."""
    for origin, (first, last) in ((origin, span) for origin, spans in part.items() for span in spans):
        for start, end in sorted(whole.get(origin, ())):
            first = end + 1 if start <= first <= end else first
        if first <= last:
            return False
    return True


def add(ranges: Ranges, origin: str, first: int, last: int) -> None:
    """Add the transactions from `first` to `last` to the set, in place."""
    spans = ranges.setdefault(origin, [])
    if spans and spans[-1][0] <= first <= spans[-1][1] + 1:  # the usual case
        spans[-1] = spans[-1][0], max(last, spans[-1][1])
        return
    ranges[origin] = joined = list[tuple[int, int]]()
    for start, end in sorted([*spans, (first, last)]):
        if joined and start <= joined[-1][1] + 1:
            start, end = joined[-1][0], max(end, joined.pop()[1])
        joined.append((start, end))


def as_text(ranges: Ranges) -> str:
    """Return the set as text that `read_gtids` parses with `by_server`."""
    parts = (
        f"{origin.removesuffix(':')}:{':'.join(f'{first}-{last}' for first, last in spans)}"
        if ":" in origin
        else f"{origin}-{spans[-1][1]}"
        for origin, spans in sorted(ranges.items())
    )
    return ",".join(parts)
