"""Tables with rows that a rule fails on, and what has been rejected of them."""

import json
from pathlib import Path

import pyarrow.parquet as pq

from lakeflow_cdc.control.rejects import RejectRecords
from lakeflow_cdc.pipeline_file import load

NUMBER = "CAST(s AS INT)"


def rule(match="*", **keys):
    return {"match": match, "derive": {"n": NUMBER}, "on_bad_row": "reject"} | keys


def table(rig, *values, name="t", columns="id INT PRIMARY KEY, s VARCHAR(20)"):
    rig.db.sql(f"CREATE TABLE {name} ({columns})")
    rig.db.sql(f"INSERT INTO {name} VALUES {', '.join(map(repr, values))}")


def rejects(rig):
    """This scenario's rows of `_cdc_rejects`. The counts for `status` must agree with them."""
    rows = rig.pipeline().sql(f"SELECT * FROM _cdc_rejects WHERE `table` LIKE '{rig.db.name}%'").to_pylist()
    counts = RejectRecords.of(load(rig.settings())).counts()
    assert sum(count for route, count in counts.items() if rig.owns(route)) == len(rows)
    return rows


def rejected(rig):
    return sorted(tuple(json.loads(row["row"]).values()) for row in rejects(rig))


def tables_of_rejects(rig):
    return list(Path(rig.target("t").location).parent.glob("_cdc_rejects_*"))


def in_files_of_rejects(rig, column):
    """The column's values in every file, whether or not a version uses it."""
    files = [pq.read_table(file) for folder in tables_of_rejects(rig) for file in folder.rglob("*.parquet")]
    return {value for rows in files if column in rows.column_names for value in rows[column].to_pylist()}
