locals {
  continuous = var.mode == "continuous"

  pipeline = <<-EOT
    version: 1
    name: "${var.name}"
    sink: {format: delta, catalog: "${var.catalog}"}
    state: ${local.volumes}/${databricks_volume.state.name}
    state_database: ${var.catalog}.${databricks_schema.state.name}
    ${var.pipeline}
  EOT

  # A new wheel or pipeline keeps its path. As a tag, this makes it a change to the jobs, which restarts them.
  revision = substr(sha256("${filesha256(var.wheel)}${local.pipeline}"), 0, 12)

  # A wheel is installed without its extras, so the driver of the `postgres` extra is added beside it.
  source_types = [for source in try(values(yamldecode(var.pipeline).sources), []) : try(lower(source.type), "")]
  packages     = anytrue([for type in local.source_types : startswith(type, "postgres")]) ? ["psycopg[binary]>=3.2"] : []

  common = {
    prefix            = "lakeflow-cdc ${var.name}"
    pipeline_path     = databricks_file.pipeline.path
    wheel_path        = databricks_file.wheel.path
    packages          = local.packages
    service_principal = var.service_principal
    runtime           = var.runtime
    node_type         = var.node_type
    policy_id         = var.policy_id
    paused            = var.paused
    time_zone         = var.schedules.time_zone
    json_logs         = var.json_logs
    emails            = var.alerts.emails
    destination_ids   = var.alerts.destination_ids
    tags              = merge(var.tags, { lakeflow-cdc = var.name, lakeflow-cdc-revision = local.revision })
  }
}
