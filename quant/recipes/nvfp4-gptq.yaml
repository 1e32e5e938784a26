# As nvfp4, with GPTQ correcting each rounding error in the weights still to come. Slower, and needs more data.
quant_stage:
  quant_modifiers:
    GPTQModifier: {targets: [Linear], scheme: NVFP4, ignore: []}
