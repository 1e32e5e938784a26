# Weights only, so every card computes the same thing. Needs no data and no model class.
quant_stage:
  quant_modifiers:
    QuantizationModifier: {targets: [Linear], scheme: NVFP4A16, ignore: []}
