locals {
  pause_status = var.common.paused ? "PAUSED" : "UNPAUSED"
  parameters   = { pipeline = var.common.pipeline_path, json-logs = tostring(var.common.json_logs) }

  single_node      = var.workers == 0
  single_node_conf = { "spark.databricks.cluster.profile" = "singleNode", "spark.master" = "local[*]" }

  # By name, which is the order in which the provider wants tasks.
  tasks = {
    for index, task in var.tasks : task.command => {
      parameters = merge(local.parameters, task.parameters)
      after      = index == 0 ? [] : [var.tasks[index - 1].command]
    }
  }
}

resource "databricks_job" "this" {
  name              = "${var.common.prefix} ${var.name}"
  tags              = var.common.tags
  timeout_seconds   = var.timeout_seconds
  control_run_state = var.continuous

  # A second run would only wait for the first, on a cluster of its own.
  max_concurrent_runs = 1

  # A run that comes due during another is skipped: the next one does its work.
  queue {
    enabled = false
  }

  run_as {
    service_principal_name = var.common.service_principal
  }

  dynamic "continuous" {
    for_each = var.continuous ? [true] : []
    content {
      pause_status = local.pause_status
    }
  }

  dynamic "schedule" {
    for_each = var.schedule == null ? [] : [var.schedule]
    content {
      quartz_cron_expression = schedule.value
      timezone_id            = var.common.time_zone
      pause_status           = local.pause_status
    }
  }

  job_cluster {
    job_cluster_key = "main"

    new_cluster {
      spark_version      = var.common.runtime
      node_type_id       = var.common.node_type
      policy_id          = var.common.policy_id
      num_workers        = var.workers
      data_security_mode = "SINGLE_USER"
      single_user_name   = var.common.service_principal
      spark_conf         = local.single_node ? local.single_node_conf : null
      custom_tags        = local.single_node ? { ResourceClass = "SingleNode" } : null
    }
  }

  dynamic "task" {
    for_each = local.tasks
    content {
      task_key        = task.key
      job_cluster_key = "main"

      dynamic "depends_on" {
        for_each = task.value.after
        content {
          task_key = depends_on.value
        }
      }

      dynamic "library" {
        for_each = concat([null], var.common.packages)
        content {
          whl = library.value == null ? var.common.wheel_path : null

          dynamic "pypi" {
            for_each = library.value == null ? [] : [library.value]
            content {
              package = pypi.value
            }
          }
        }
      }

      python_wheel_task {
        package_name     = "lakeflow_cdc"
        entry_point      = task.key
        named_parameters = task.value.parameters
      }
    }
  }

  email_notifications {
    on_failure = var.common.emails
  }

  webhook_notifications {
    dynamic "on_failure" {
      for_each = var.common.destination_ids
      content {
        id = on_failure.value
      }
    }
  }

  notification_settings {
    no_alert_for_skipped_runs  = true
    no_alert_for_canceled_runs = true
  }
}
