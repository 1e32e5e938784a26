# A team with one production server and two bench boxes. docs/configuration.md explains every key.
format: 1

hosts:
  prod:
    role: production
    gpu: h100-nvl
    cards: 2
    link: nvlink
  bench-1: {role: bench, gpu: rtx-pro-6000}
  bench-2: {role: bench, gpu: rtx-pro-6000}

slots:
  chat:
    host: prod
    engine: 0.35.0
    suite: standard
    needs: {context: 32K, tools: true, json_schema: true}
    fallbacks:
      - --quantization fp8
      - min_context: 16K

allow:
  licences: [apache-2.0, mit, llama3.3, gemma]
