# For real slots. It is large enough to prove the default tolerance of 1.5 points. The floors are not measured: they lie
# a little above chance, to turn away a broken model from an empty slot. Raise them to what the slot needs.
format: 1
tasks:
  - name: gsm8k
    match: number
    floor: 10%
    config:
      # lm-eval's 256 tokens cut a chat model's working short.
      generation_kwargs: {until: ["Question:"], do_sample: false, max_gen_toks: 1024}
  - {name: ifeval, metric: prompt_level_strict_acc, floor: 20%}
  - {name: mmlu_pro, match: choice, slices: category, floor: 12%}
  - {name: long_retrieval, floor: 50%}
  - {name: tool_calling, when: tools, floor: 50%}
  - {name: tool_chains, when: tools, floor: 50%}
  - {name: image_reading, when: images, floor: 50%}
