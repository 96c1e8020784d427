# Example alerts. Start the jobs with --metrics, and scrape them under the Prometheus job name `lakeflow-cdc`.
groups:
  - name: lakeflow-cdc
    rules:
      - alert: CdcJobDown
        expr: up{job="lakeflow-cdc"} == 0
        for: 5m
        annotations:
          summary: "{{ $labels.instance }} does not answer. Its other alerts are silent meanwhile."
      - alert: CdcJobFailed
        expr: lakeflow_cdc_job_state{name=~"capture|apply", state=~"failed|killed"} == 1
        for: 5m
        annotations:
          summary: "{{ $labels.name }} is {{ $labels.state }}, and has not started again. `lakeflow-cdc status` gives its error."
      - alert: CdcJobHasOldFile
        expr: lakeflow_cdc_job_file_is_current == 0
        for: 1h
        annotations:
          summary: "{{ $labels.name }} runs with an earlier version of the pipeline file. `lakeflow-cdc reload` takes up the new one, or says why not."
      - alert: CdcTableStopped
        expr: lakeflow_cdc_table_state{state="stopped"} == 1
        annotations:
          summary: "{{ $labels.table }} is stopped. `lakeflow-cdc status` gives the cause and the remedy."
      - alert: CdcRowsRejected
        expr: lakeflow_cdc_rejected_rows > 0
        for: 15m
        annotations:
          summary: "{{ $labels.target }} lacks {{ $value }} rows of {{ $labels.table }}. _cdc_rejects has them, with the cause."
      - alert: CdcTableBehind
        expr: lakeflow_cdc_lag_seconds > 600 unless ignoring (state) lakeflow_cdc_table_state{state="paused"} == 1
        for: 5m
        annotations:
          summary: "{{ $labels.table }} is {{ $value | humanizeDuration }} behind its source."
      - alert: CdcKafkaRetentionRunningOut
        expr: lakeflow_cdc_resume_by_time_seconds - time() < lakeflow_cdc_lag_seconds
        annotations:
          summary: "{{ $labels.table }} has waited for `resume` through half of Kafka's retention. At its end, it needs a new copy."
      - alert: CdcCopyStalled
        expr: >-
          lakeflow_cdc_chunks_done < lakeflow_cdc_chunks
          unless ignoring (state) lakeflow_cdc_table_state{state="paused"} == 1
          unless on (pipeline) changes(lakeflow_cdc_chunks_done[1h]) > 0
        for: 15m
        annotations:
          summary: "{{ $labels.table }} waits to be copied, and no chunk has landed for an hour. Does `snapshot` run?"
      - alert: CdcBinlogRunningOut
        expr: lakeflow_cdc_binlog_retention_left_seconds < lakeflow_cdc_capture_lag_seconds
        for: 5m
        annotations:
          summary: "Capture has used half of the binlog retention of {{ $labels.source }}. At its end, every table is copied again."
      - alert: CdcSlotRetainsWal
        expr: max by (pipeline, source) (lakeflow_cdc_retained_log_bytes) > 10 * 1024 ^ 3
        for: 15m
        annotations:
          summary: "The slot of {{ $labels.source }} keeps {{ $value | humanize1024 }}B of WAL on the server's disk. Is capture behind, or has a transaction been open for long?"
