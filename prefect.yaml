# Deployments for a Prefect server: `prefect deploy --all` from a checkout, with a process work pool named bench.
name: dropgate

deployments:
  - name: triage
    entrypoint: flows/triage.py:triage
    work_pool: {name: bench}
  - name: sweep
    entrypoint: flows/sweep.py:sweep
    work_pool: {name: bench}
    concurrency_limit: {limit: 1, collision_strategy: CANCEL_NEW}
    schedules:
      - {cron: "0 2 * * 6", timezone: UTC}
