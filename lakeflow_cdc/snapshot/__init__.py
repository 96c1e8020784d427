"""The snapshot job, which copies tables in chunks. Each chunk is exact at a recorded position of the source's log.

A copy is one reading of a whole table into the lake, and a chunk is one key range of it. A wave is the chunks that are
read together. A chunk's watermarks are the positions of the log just before and just after its rows were selected.

The path of one chunk. `runtime.jobs.Jobs.run_snapshot` calls `SnapshotJob.run`, which leads to step 1. Steps 7 and 8
run in a Spark task, and the others on the driver.

 1. job.py                SnapshotJob._copy_all     alternates between beginning copies and copying waves
 2. begin/copy_planner.py CopyPlanner.begin_copies  records a new copy, and creates its empty table
 3. copier.py             Copier._copy_wave         calls steps 4, 5, 6 and 9, in that order
 4. recovery.py           Recovery.recover          records the chunks that landed just before a crash
 5. task_planner.py       TaskPlanner.plan          gives the chunk its key range
 6. read/wave_reader.py   WaveReader.read           runs `Wave.write_files`, or builds the DataFrame of `Wave.rows`
 7. read/chunk_reader.py  ChunkReader.read          takes the low watermark, the rows and the high watermark
 8. read/backfill.py      backfill_rows             applies the changes between the watermarks to the rows
 9. commit.py             Committer.commit          commits the rows with their `CommitMetadata`, then records the chunk

For a fast-path table, step 6 returns files that the tasks have written. For any other table it returns a lazy
DataFrame, so steps 7 and 8 run when Spark's writer consumes that DataFrame in step 9.

A comparing copy, which heals or adopts its target, also reads in step 9. read/comparing.py then compares the wave's
rows with the target's, and only what differs is committed to the staging table. See lake/comparison.py.

Step 9 commits files with `DirectWrites.append`, and a DataFrame with `LakeTable.append`. It records the chunk with
`CopyLog.record`, in `control/tables/copies.py`.

Apply takes over once the last chunk is recorded. It replays the changes after each chunk's `replay_after`, and it moves
a copy that was made in a staging table into the target. Shards may share one: see begin/shared_staging.py.

plan.py chooses the copies of the next waves, and sizes chunks and waves. faults.py confines an error to its table.
log_fingerprints.py records what is needed to notice a restore of the source. sizes.py estimates what is left to read.
"""
