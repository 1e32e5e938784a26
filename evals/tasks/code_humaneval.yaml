task: code_humaneval
custom_dataset: !function programs.humaneval
output_type: generate_until
test_split: test
doc_to_text: "Complete this Python function. Give the whole function in one code block.\n\n```python\n{{prompt}}```"
doc_to_target: canonical_solution
generation_kwargs:
  until: []
  do_sample: false
  max_gen_toks: 1024
process_results: !function programs.passes_tests
metric_list:
  - {metric: pass, aggregation: mean, higher_is_better: true}
metadata: {version: 1}
