"""Checks what a capture has put into Kafka. The last change of each key must give the source's rows."""

import io
from collections import defaultdict
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
from confluent_kafka import Consumer, KafkaError, TopicPartition

from benchmarks.speed.postgres.workload import KINDS
from lakeflow_cdc.compute.arrow import last_of_each_key
from lakeflow_cdc.model.log.segment import BEFORE, DELETE
from lakeflow_cdc.model.schema.table import OP
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.topic.client import Topic
from lakeflow_cdc.topic.messages import RowsHeader, decode_header, decode_rows

_MODULUS, _WEIGHTS = 1_000_003, 97
_INTEGERS, _DECIMAL, _TIMES = ("integer", "bigint"), "numeric", "timestamp"


def captured(bench, settings):
    """Each table's changes in the pipeline's topic."""
    topic, found = Topic.of(load(settings), "main", bench.broker.address), defaultdict(list)
    for message in _messages(topic.settings, [topic.name]):
        if isinstance(header := decode_header(message.key(), topic.name), RowsHeader):
            rows = decode_rows(message.value())
            found[str(header.table)].append(rows.filter(pc.not_equal(rows[OP], BEFORE)))
    return {table: pa.concat_tables(parts, promote_options="default") for table, parts in found.items()}


def sent_by_debezium(bench, workload):
    """Each table's changes in Debezium's topics, without the decimals and times, which it prints in its own way."""
    lines, found = defaultdict(list), {}
    for message in _messages(bench.kafka_client, [f"peer.{table}" for table in workload.tables]):
        lines[message.topic().removeprefix("peer.")].append(message.value())
    for kind, (key, *_) in KINDS.items():
        columns = [column for column in bench.columns(f"bench.{kind}") if not column[1].startswith((_DECIMAL, _TIMES))]
        row = pa.struct([(name, pa.int64() if declared in _INTEGERS else pa.string()) for name, declared in columns])
        event = pa.schema([("op", pa.string()), ("before", pa.struct([(key, pa.int64())])), ("after", row)])
        options = pyarrow.json.ParseOptions(event, unexpected_field_behavior="ignore")
        for table in workload.tables_of(kind):
            events = pyarrow.json.read_json(io.BytesIO(b"\n".join(lines.pop(table))), parse_options=options).flatten()
            values = {name: events[f"after.{name}"] for name, _ in columns}
            found[table] = pa.table(values | {key: pc.coalesce(values[key], events[f"before.{key}"]), OP: events["op"]})
    return found


def require_complete(bench, workload, reader, changes):
    """Compare a sum for each column. A value counts by a weight that its key gives, so it must be in the right row."""
    if (count := sum(map(len, changes.values()))) != workload.changes:
        raise SystemExit(f"{reader} has sent {count:,} of {workload.changes:,} changes.")
    with bench.server.connect() as connection:
        for kind, (key, *_) in KINDS.items():
            tables = workload.tables_of(kind)
            columns = [column for column in bench.columns(tables[0]) if column[0] in changes[tables[0]].column_names]
            terms = (f"SUM({_number_in_sql(*column)} % {_MODULUS} * ({key} % {_WEIGHTS} + 1))" for column in columns)
            query = f"SELECT COUNT(*), {', '.join(terms)} FROM"
            for table in tables:
                last = last_of_each_key(changes[table], [key])
                rows = last.filter(pc.not_equal(last[OP], DELETE))
                weights = rows[key].to_numpy() % _WEIGHTS + 1
                sums = (np.fmod(_numbers(rows[name]), _MODULUS) @ weights for name, _ in columns)
                found, wanted = (len(rows), *map(int, sums)), connection.execute(f"{query} {table}").fetchone()
                if found != wanted:
                    raise SystemExit(f"By {reader}, {table} has the count and sums {found}, and not {wanted}.")


def _number_in_sql(name, declared):
    if declared in _INTEGERS:
        return f"{name}::bigint"
    if declared == _DECIMAL:
        return f"({name} * 100)::bigint"
    if declared.startswith(_TIMES):
        return f"(EXTRACT(epoch FROM {name}) * 1000000)::bigint"
    return f"octet_length(concat({name}))"


def _numbers(values):
    if pa.types.is_decimal(values.type):
        values = pc.multiply(values, 100)
    elif pa.types.is_string(values.type):
        values = pc.binary_length(values)
    return values.cast(pa.int64()).fill_null(0).to_numpy()


def _messages(client, names):
    settings = client | {"group.id": "benchmark", "enable.partition.eof": True, "enable.auto.commit": False}
    with closing(Consumer(settings | {"fetch.queue.backoff.ms": 10})) as consumer:
        consumer.assign([TopicPartition(name, 0, 0) for name in names])
        unfinished = set(names)
        while unfinished:
            if (message := consumer.poll(60)) is None:
                raise SystemExit(f"{min(unfinished)} could not be read to its end.")
            if not (error := message.error()):
                yield message
            elif error.code() == KafkaError._PARTITION_EOF:
                unfinished.discard(message.topic())
            else:
                raise SystemExit(f"{message.topic()}: {error}")
