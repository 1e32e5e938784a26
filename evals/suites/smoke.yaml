# Tells a working model from a broken one, offline and in about a minute on two CPU cores. It does not rank good
# models. docs/benchmarks.md has the measurements behind the floors.
format: 1
tasks:
  - {name: smoke_retrieval, floor: 25%}
  - {name: smoke_instructions, floor: 25%}
  - {name: smoke_arithmetic, floor: 25%}
  - {name: smoke_likelihood, metric: bits_per_byte, floor: 2.0, margin_percent: 15}
