# The deployments that `dropgate deploy` registers. The site file's `schedules` replace the ones here.
name: dropgate

pull:
  - dropgate.fleet.deploying.installed_folder: {}

definitions:
  common: &common {name: dropgate, tags: [dropgate]}
  pool: &pool
    name: dropgate
    job_variables: {command: python -m dropgate.fleet.flow_run}
  alone: &alone {limit: 1, collision_strategy: CANCEL_NEW}

deployments:
  - <<: *common
    entrypoint: flows/triage.py:triage
    work_pool: {<<: *pool, work_queue_name: bench}

  - <<: *common
    entrypoint: flows/sweep.py:sweep
    work_pool: {<<: *pool, work_queue_name: sweeps}
    concurrency_limit: {limit: 1, collision_strategy: ENQUEUE}
    schedules:
      - {cron: "0 2 * * 6", timezone: UTC}

  - <<: *common
    entrypoint: flows/watch.py:watch
    work_pool: {<<: *pool, work_queue_name: errands}
    concurrency_limit: *alone
    schedules:
      - {cron: "*/10 * * * *", timezone: UTC}

  - <<: *common
    entrypoint: flows/rehearse.py:rehearse
    work_pool: {<<: *pool, work_queue_name: bench}

  - <<: *common
    entrypoint: flows/loadtest.py:loadtest  # It hands itself to the slot's production host.
    work_pool: {<<: *pool, work_queue_name: errands}

  - <<: *common
    entrypoint: flows/promote.py:promote
    work_pool: {<<: *pool, work_queue_name: errands}
