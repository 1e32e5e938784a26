# Weights and activations in NVFP4 (W4A4), rounded to nearest. Calibration sets the activations' global scales.
# These are llm-compressor's own recipes; dropgate adds what ../ignore.yaml finds in the model to `ignore`.
quant_stage:
  quant_modifiers:
    QuantizationModifier: {targets: [Linear], scheme: NVFP4, ignore: []}
