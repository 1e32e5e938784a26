# As nvfp4, with each block's scale searched for the least error on the calibration data, and with the layers that
# suffer most kept in FP8 or 16 bits. nvfp4-mixed@5 is the same with another budget.
extra_bytes_percent: 10
quant_stage:
  quant_modifiers:
    QuantizationModifier: {targets: [Linear], scheme: NVFP4, weight_observer: imatrix_exact, ignore: []}
