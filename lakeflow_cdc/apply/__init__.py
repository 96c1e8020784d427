"""The apply job, which merges the changes in Kafka into the lake.

The streaming query is only a timer and a source of message headers. No row flows through the query, and its checkpoint
is thrown away. Each step reads its rows from Kafka by offset, and the control table says what has been applied.
With `once`, a batch that has nothing but heartbeats needs no query, and so no Spark.

A route is one source table on its way into one target. A header is a message's Kafka key, which describes its rows. A
heartbeat is a message that lies between two transactions. A step takes one route to a heartbeat, and a round is the
next step of each route. A cut lists the version of each target at one position of each source.

The path of one change:

    job       ApplyJob.run                 takes the job's lock, and starts the query.
    batch     BatchHandler.__call__        gets each trigger. `_apply` lists what a batch does.
    read      topic_reader.headers         collects the change's header, for a `HeaderIndex`.
    plan      planner.next_step            makes its route's next `Step` from the headers.
              grouping.groups_of           joins the steps that make one commit to one table.
    schedule  CatchUp.run, Rounds.run      call those two for round after round, up to the batch's last heartbeat.
              Scheduler.take               records where the steps will end, and later that they have ended.
              dispatcher.dispatch          runs each group in the round's shared Spark job, or apart, in its own jobs.
    write     Executor.prepare, .commit    read the table's version before the shared job, and commit after it.
              Executor.write               does a group that runs apart, and repeats it if a commit loses a race.
    merge     choose.choose_path           picks the fast path, or gives the reason for Spark's MERGE.
              arrow.merge_together         is the fast path. Its tasks decode the change, and write the files.
              spark.SparkMerger.merge      is Spark's MERGE, which always runs apart.
    cuts      Cutter.close                 records the table's new version in a consistent cut.

Both paths get the change's message from `topic_reader.Messages`, and decode it with `decode.ChangeDecoder`. The fast
path writes through `LakeTable.direct_merge`, which leads to `lake/files/upsert.py`. Spark's path calls
`LakeTable.merge`, in `lake/sql/table.py`. The scheduler's records go to `control/tables/applied.py`.

`maintenance` then compacts, thins and checks the targets, and `requests` carries out what commands ask for. `steps` has
the types that all these parts pass on. `schema` decides how a table follows DDL, and `cascades` works out the changes
that foreign keys cause.

Imports go one way. Each of these imports only from those after it: job, batch, requests, cuts and maintenance,
schedule, write, merge, cascades, plan, read and schema, steps. So a part imports the parts that it calls and those that
make its input.
"""
