"""Limits on the pipeline file. They lie far above real use, and keep a wrong file from stalling a command."""

import math
import re
from functools import lru_cache
from pathlib import Path

import regex
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from lakeflow_cdc.model.errors import ConfigError

MAX_BYTES = 4 << 20
MAX_DEPTH = 32
MAX_EXPANDED_BYTES = 16 << 20
MAX_PATTERN_LENGTH = 4000
MAX_REPEATS = 10_000
REGEX_SECONDS = 1.0
_NODE_BYTES = 16  # what a value counts for besides its text

TOO_DEEP = f"lists and keys are nested more than {MAX_DEPTH} deep. Check the brackets and the indentation"


def read_limited(file: Path) -> bytes:
    """Return the file's content. Raise OSError, or ValueError if the file is too large."""
    with file.open("rb") as stream:
        content = stream.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"{file} is larger than {MAX_BYTES >> 20} MiB")
    return content


def require_small_expansion(root: Node, file: Path) -> None:
    """Refuse a document that would be too large or too deep with its aliases expanded. No alias is expanded here."""
    measured: dict[int, tuple[int, int]] = {}

    def refusal(node: Node, fault: str) -> ConfigError:
        return ConfigError(f"{file}, line {node.start_mark.line + 1}: {fault}.")

    def size_and_depth(node: Node, level: int) -> tuple[int, int]:
        if isinstance(node, ScalarNode):
            return _NODE_BYTES + len(node.value), 1
        if id(node) not in measured and level <= MAX_DEPTH:
            children = [part for pair in node.value for part in pair] if isinstance(node, MappingNode) else node.value
            parts = [size_and_depth(child, level + 1) for child in children]
            depth = 1 + max((depth for _, depth in parts), default=0)
            measured[id(node)] = _NODE_BYTES + sum(size for size, _ in parts), depth
        size, depth = measured.get(id(node), (0, 1))
        if level + depth - 1 > MAX_DEPTH:
            raise refusal(node, f"through aliases, lists and keys are nested more than {MAX_DEPTH} deep. Use fewer")
        if size > MAX_EXPANDED_BYTES:
            raise refusal(node, f"with its aliases written out, this passes {MAX_EXPANDED_BYTES >> 20} MiB. Use fewer")
        return size, depth

    size_and_depth(root, 1)


def require_short_pattern(pattern: str) -> None:
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise ValueError(f"a pattern may have {MAX_PATTERN_LENGTH:,} characters. Split it into several")


def require_few_repeats(pattern: str) -> None:
    """Refuse a regex that is too large to compile.

    Compiling writes each counted repeat out, and repeated groups may be nested, so their counts multiply.
    """
    counts = [(bool(group), int(count or 1) or 1) for group, count in re.findall(r"(\))?\{(\d*)", pattern)]
    of_groups = math.prod(count for is_of_group, count in counts if is_of_group)
    if of_groups * max((count for is_of_group, count in counts if not is_of_group), default=1) > MAX_REPEATS:
        raise ValueError(f"its counts in braces multiply to more than {MAX_REPEATS:,}. Write + or * for some of them")


def groups_if_matched(pattern: str, name: str, origin: str) -> dict[str, str] | None:
    """Return the pattern's named groups if it matches the whole name, and otherwise None.

    This uses `regex` because `re` has no time limit, and a repeat within a repeat can take years on one long name.
    """
    for _ in range(2):  # The limit counts the time of all threads, so a busy process can exceed it once by chance.
        try:
            match = compiled(pattern).fullmatch(name, concurrent=False, timeout=REGEX_SECONDS)
        except TimeoutError:
            continue
        return match.groupdict("") if match else None
    raise ConfigError(
        f"{origin}: its regular expression takes more than {REGEX_SECONDS:g} s on {name}. "
        r"Rewrite it with no repeat inside another, such as \w+ for (\w+_?)+."
    )


@lru_cache(16384)
def compiled(pattern: str) -> "regex.Pattern[str]":
    return regex.compile(pattern)
