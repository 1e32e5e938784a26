task: smoke_instructions
include: _generated_yaml
custom_dataset: !function generated.instructions
