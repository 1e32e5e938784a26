# A first look, at about a twentieth of the standard suite's cost. It can prove a tolerance of about 7 points. Its items
# are among the standard suite's, which does not ask them again. The floors are not measured.
format: 1
tasks:
  - name: gsm8k
    match: number
    items: 100
    floor: 10%
    config:
      generation_kwargs: {until: ["Question:"], do_sample: false, max_gen_toks: 1024}
  - {name: ifeval, metric: prompt_level_strict_acc, items: 80, floor: 20%}
  - {name: mmlu_pro, match: choice, items: 500, floor: 12%}
  - {name: long_retrieval, items: 6, floor: 30%, blocking: false}  # Too few to decide.
  - {name: tool_calling, when: tools, items: 30, floor: 50%}
  - {name: image_reading, when: images, items: 30, floor: 40%}
