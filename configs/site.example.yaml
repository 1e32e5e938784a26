# A team with one production server and two bench boxes. docs/reference/configuration.md explains every key.
format: 1

hosts:
  prod:
    role: production
    gpu: h100-nvl
    cards: 2
    link: nvlink
    window: 22:00-06:00 Europe/Berlin
    free: systemctl stop dropgate-serve-chat
    restore: systemctl start dropgate-serve-chat
  bench-1: {role: bench, gpu: rtx-pro-6000}
  bench-2: {role: bench, gpu: rtx-pro-6000}  # While it is lent to students: role: sandbox

slots:
  chat:
    host: prod
    engine: 0.35.0
    suite: standard
    needs: {context: 32K, tools: true, json_schema: true}
    fallbacks:
      - --quantization fp8
      - min_context: 16K
    policy: {approval: true}

watches:
  - {models: Qwen/Qwen3*, skip: ["*GGUF*", "*MLX*", "*-Base"]}

schedules: {sweep: 0 2 * * 6, timezone: Europe/Berlin}

notify:
  webhook: $DROPGATE_WEBHOOK

allow:
  licences: [apache-2.0, mit, llama3.3, gemma]
