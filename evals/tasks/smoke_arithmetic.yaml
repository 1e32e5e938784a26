task: smoke_arithmetic
include: _generated_yaml
custom_dataset: !function generated.arithmetic
