# The control: FP8 weights, with activations scaled at run time. Needs no data and no model class.
quant_stage:
  quant_modifiers:
    QuantizationModifier: {targets: [Linear], scheme: FP8_DYNAMIC, ignore: []}
