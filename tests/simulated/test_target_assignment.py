"""Where a new copy lands, or why it cannot, given the rules, the other copies and what is in the lake."""

import uuid
from dataclasses import replace

import pytest

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.names import SourceTable, TableName
from lakeflow_cdc.model.schema.layout import Layout
from lakeflow_cdc.model.schema.table import Column, KeyPart, TableSchema
from lakeflow_cdc.model.state.progress import Applied
from lakeflow_cdc.model.state.route_state import RouteState
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.rules.routing import routes_of, rule_of
from lakeflow_cdc.snapshot.begin.target_assignment import TargetAssigner
from tests.support.changes import NAME, SCHEMA, TIME, at, copy_of
from tests.support.in_memory.lake import Lake
from tests.support.in_memory.spark import Session

SHARDS = {"match": "shop.s*", "target": "shop.t"}
HISTORY = {"match": "shop.t", "mode": "history"}
HIDDEN = {"match": "shop.t", "columns": {"exclude": ["v"]}}


class Site:
    """A source with some tables, a lake, and the copies that have gone live in it."""

    def __init__(self, folder):
        self.folder, self.lake, self.live = folder, Lake(Session(None)), {}
        self.tables, self.rules, self.views = ["t"], [], []
        self.target = self.lake.table(NAME)

    def assigner(self, **known):
        source = {"type": "mysql", "host": "127.0.0.1", "user": "cdc", "password": "unused", "include": ["shop.*"]}
        sink = {"format": "delta", "path": str(self.folder)}
        settings = {"sources": {"main": source}, "sink": sink, "rules": self.rules, "views": self.views}
        config = load({"version": 1, "name": "shop", **settings})
        routes = [route for name in self.tables for route in routes_of(config, source_table(name))]
        route_states = {
            route: RouteState(rule_of(config, route), copy, Applied(copy.id, at(1), 0, TIME), **known)
            for route, copy in self.live.items()
        }
        return TargetAssigner(config, self.lake, routes, route_states)

    def assign(self, table="t", schema=SCHEMA, assigner=None):
        assigner = assigner or self.assigner()
        return assigner.assign(replace(copy_of(schema=schema), route=route_of(assigner, table), id=uuid.uuid4().hex))

    def land(self, table="t", schema=SCHEMA):
        copy = replace(self.assign(table, schema), chunks=copy_of((None, 1, 1)).chunks)
        if not self.target.exists():
            self.target.create(copy.shape.stored, copy.owner, Layout())
        self.live[copy.route] = copy
        return copy


def source_table(name):
    return SourceTable("main", TableName("shop", name))


def route_of(assigner, table):
    return next(route for route in assigner.routes if route.table == source_table(table))


def with_column(name, lake_type):
    return replace(SCHEMA, columns=(SCHEMA.columns[0], Column(name, lake_type)))


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.fixture
def shards(site):
    site.tables, site.rules = ["s1", "s2"], [SHARDS]
    return site


def test_first_copy_of_a_mirror_goes_straight_into_its_target(site):
    copy = site.assign()
    assert copy.chunk_table == NAME
    assert copy.owner == copy.id


def test_later_copy_of_a_mirror_is_staged_and_may_replace_only_the_earlier(site):
    earlier, copy = site.land(), site.assign()
    assert copy.staging
    assert copy.recopy_history.replaces == (earlier.id,)
    assert not copy.recopy_history.purges


def test_mirror_whose_target_was_removed_is_copied_straight_into_a_new_one(site):
    earlier = site.land()
    assert not site.assigner().has_lost_its_target(earlier.route)
    site.target.drop()
    assert site.assigner().has_lost_its_target(earlier.route)
    assert site.assign().chunk_table == NAME


def test_someone_elses_table_is_not_taken(site):
    site.target.occupy()
    with pytest.raises(TableError, match="already holds data that is not this pipeline's"):
        site.assign()


def test_names_that_differ_only_by_case_collide(site):
    site.tables = ["t", "T"]
    with pytest.raises(TableError, match=r"It and shop\.T of source main would land on one name"):
        site.assign()


def test_target_of_a_view_is_not_taken(site):
    site.views = [{"target": "shop.t", "sql": "SELECT * FROM shop.other"}]
    with pytest.raises(TableError, match="A view has its target"):
        site.assign()


def test_copy_that_hides_more_has_the_earlier_versions_removed(site):
    site.land()
    site.rules = [HIDDEN]
    assert site.assign().recopy_history.purges


def test_column_that_may_be_a_hidden_one_under_a_new_name_is_refused(site):
    site.rules = [HIDDEN]
    site.land()
    with pytest.raises(TableError, match="the new w may hold the same values"):
        site.assign(schema=with_column("w", "int"))


def test_later_copy_continues_history(site):
    site.rules = [HISTORY]
    earlier, copy = site.land(), site.assign()
    assert copy.owner == earlier.owner
    assert copy.recopy_history.continues
    assert copy.recopy_history.replaces == ()


def test_history_is_not_continued_under_another_key(site):
    site.rules = [HISTORY]
    site.land()
    with pytest.raises(TableError, match="Its key is not the one that its target keeps rows by"):
        site.assign(schema=replace(SCHEMA, key=(KeyPart("v"),)))


def test_history_that_shows_what_is_hidden_now_is_not_continued(site):
    site.rules = [HISTORY]
    site.land()
    site.rules = [HISTORY, HIDDEN]
    with pytest.raises(TableError, match="shows a column that its rules hide now"):
        site.assign()


def test_lost_history_waits_until_a_person_accepts_that(site):
    site.rules = [HISTORY]
    earlier = site.land()
    site.target.drop()
    with pytest.raises(TableError, match="a past that no copy can bring back"):
        site.assign()
    assert site.assign(assigner=site.assigner(accepts_loss=True)).owner != earlier.owner


def test_shards_that_begin_together_have_one_owner(shards):
    assigner = shards.assigner()
    first, second = (shards.assign(table, assigner=assigner) for table in shards.tables)
    assert first.spec.merged
    assert first.owner == second.owner
    assert first.staging != second.staging


def test_later_shard_joins_the_target_and_is_looked_at_last(shards):
    earlier = shards.land("s2")
    assert shards.assign("s1", with_column("v", "bigint")).owner == earlier.owner
    assert [route.table.name.table for route in shards.assigner().in_order()] == ["s2", "s1"]


@pytest.mark.parametrize(
    ("schema", "rule", "cause"),
    [
        (TableSchema(SCHEMA.columns, (KeyPart("v"),)), {}, r"the keys are \(v\) and \(k\)"),
        (with_column("v", "string"), {}, "no type holds v as both string and int"),
        (SCHEMA, {"mode": "append"}, "the modes are append and mirror"),
        (SCHEMA, {"partition_by": ["v"]}, "their rules partition or cluster it differently"),
    ],
)
def test_shard_that_does_not_fit_the_others_is_refused(shards, schema, rule, cause):
    shards.land("s1")
    shards.rules = [SHARDS, {"match": "shop.s2", **rule}]
    with pytest.raises(TableError, match=f"cannot be merged with main.shop.s1, because {cause}"):
        shards.assign("s2", schema)


def test_mirror_that_must_share_its_target_is_replaced_by_a_merged_one(site):
    earlier = site.land()
    site.tables, site.rules = ["t", "s1"], [SHARDS, {"match": "shop.t", "target": "shop.t"}]
    assigner = site.assigner()
    assert assigner.must_share_target(earlier.route)
    first, second = (site.assign(table, assigner=assigner) for table in site.tables)
    assert first.recopy_history.replaces == (earlier.id,)
    assert first.spec.merged
    assert second.owner == first.owner
