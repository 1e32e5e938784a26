task: smoke_retrieval
include: _generated_yaml
custom_dataset: !function generated.retrieval
