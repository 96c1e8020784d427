"""A wrong file is refused with its cause. Without a limit, each of these runs for hours or out of memory."""

import pytest

from lakeflow_cdc import ConfigError
from lakeflow_cdc.config import limits
from lakeflow_cdc.config.watch import require_current
from lakeflow_cdc.model.errors import TransientError
from lakeflow_cdc.model.names import SourceTable, TableName
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.rules.routing import routes_of
from lakeflow_cdc.rules.unmatched import misses, problems_of

HEAD = """\
version: 1
name: shop
sources:
  main: {type: mysql, host: 127.0.0.1, user: cdc, include: [shop.*]}
sink: {path: ./lake}
"""
LONG = SourceTable("main", TableName("shop", "customer_order_line_items_archive_2024_q1"))


@pytest.fixture
def loaded(tmp_path):
    def write_and_load(text):
        (tmp_path / "pipeline.yaml").write_text(text)
        return load(tmp_path / "pipeline.yaml")

    return write_and_load


def levels(entry):
    return "a0: &a0 {k: x}\n" + "".join(f"a{n}: &a{n} {entry([f'*a{n - 1}'] * 9)}\n" for n in range(1, 10))


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        (levels(lambda aliases: f"[{', '.join(aliases)}]"), r"line 12: with its aliases written out, .* 16 MiB"),
        (levels(lambda aliases: f"{{<<: [{', '.join(aliases)}]}}"), "with its aliases written out"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 200}]", "line 7: with its aliases written out"),
        ("rules: " + "[" * 5000, "line 6: lists and keys are nested more than 32 deep"),
        ("rules:\n" + "".join(f"{' ' * n}k:\n" for n in range(1, 99)), "nested more than 32 deep"),
        ("rules: &a [*a]", "line 6: through aliases, lists and keys are nested"),
        ("a0: &a0 []\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 99)), "through aliases"),
        (f"rules: [{{match: 'shop.{'a.' * 3000}'}}]", "rules.0.match: a pattern may have 4,000 characters"),
        ("rules: [{match: 're:((a{1000}){1000}){1000}'}]", "rules.0.match: its counts in braces multiply"),
        (f"rules: [{{match: 're:{'(' * 1500}{')' * 1500}'}}]", "rules.0.match: this is not a regular expression"),
    ],
    ids=range(10),
)
def test_file_past_a_limit_is_refused_with_the_place(loaded, text, fault):
    with pytest.raises(ConfigError, match=fault):
        loaded(HEAD + text)


def test_dump_that_is_given_by_mistake_is_not_read(tmp_path):
    with (tmp_path / "dump.sql").open("wb") as dump:
        dump.truncate(100 << 20)
    with pytest.raises(ConfigError, match=r"dump\.sql is larger than 4 MiB"):
        load(tmp_path / "dump.sql")


def test_reference_to_an_endless_file_is_refused(loaded):
    with pytest.raises(ConfigError, match="hash_key: /dev/zero is larger than 4 MiB"):
        loaded(HEAD + "hash_key: ${file:/dev/zero}")


def test_running_job_waits_when_its_file_outgrows_the_limit(loaded, tmp_path):
    config = loaded(HEAD)
    (tmp_path / "pipeline.yaml").write_text(HEAD + "#" * limits.MAX_BYTES)
    with pytest.raises(TransientError, match="larger than 4 MiB"):
        require_current(config)


def test_dict_that_holds_itself_is_refused():
    rules = []
    rules.append(rules)
    with pytest.raises(ConfigError, match="rules: lists and keys are nested"):
        load({"rules": rules})


def test_aliases_and_merges_of_real_use_pass(loaded):
    columns = ", ".join(f"column_{number}" for number in range(50))
    rules = "".join(f"  - {{<<: *first, match: shop.t{number}}}\n" for number in range(1000))
    config = loaded(f"{HEAD}rules:\n  - &first {{match: shop.t, columns: {{exclude: [{columns}]}}}}\n{rules}")
    assert config.rules[1000].match == "shop.t999"
    assert len(config.rules[1000].columns.exclude) == 50


def test_repeat_within_a_repeat_gets_its_answer(loaded):
    config = loaded(HEAD + r"rules: [{match: 're:shop\.(\w+_?)+_old', target: old.t}]")
    assert [route.target for route in routes_of(config, LONG)] == [LONG.name]


def test_regular_expression_that_takes_too_long_is_named(loaded, monkeypatch):
    monkeypatch.setattr(limits, "REGEX_SECONDS", 0.01)
    config = loaded(HEAD + r"rules: [{match: 're:shop\.(\w|\w\w|\w\w\w)+\1x', target: old.t}]")
    with pytest.raises(ConfigError, match=f"line 6: rules.0: its regular expression takes more than .* on {LONG}"):
        routes_of(config, LONG)


def test_faults_are_listed_a_screen_at_a_time(loaded):
    with pytest.raises(ConfigError) as raised:
        loaded(HEAD + "".join(f"key{number}: 1\n" for number in range(500)))
    *shown, last = str(raised.value).splitlines()
    assert len(shown) == 20
    assert last == "There are 480 more. Fix these first."


def test_rules_that_match_nothing_are_listed_a_screen_at_a_time():
    source = {"type": "mysql", "host": "127.0.0.1", "user": "cdc", "include": ["shop.*"], "exclude": ["other.*"]}
    rules = [{"match": f"shop.t{number}"} for number in range(10_000)]
    config = load({"version": 1, "name": "shop", "sources": {"main": source}, "sink": {"path": "lake"}, "rules": rules})
    problems = problems_of(misses(config, {LONG: ["id"]}))
    assert [problem.severity for problem in problems] == ["error"] * 21
    assert problems[-1].cause == "9,981 more patterns of the file match nothing."
