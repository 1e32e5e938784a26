# For slots whose models think before they answer. AIME has 30 problems a year, so each is asked 8 times; its errors
# are clustered by problem. As in the standard suite, the floors are not measured.
format: 1
tasks:
  - name: aime24
    match: number
    repeats: 8
    config: &answer_budget
      # The thinking has a budget of its own: the slot's sampling.thinking_tokens.
      generation_kwargs: {until: ["Question:"], do_sample: false, max_gen_toks: 2048}
  - {name: aime25, match: number, repeats: 8, config: *answer_budget}
  - {name: mmlu_pro, match: choice, items: 2000, floor: 12%}
