task: long_retrieval
include: _generated_yaml
custom_dataset: !function long_context.retrieval
dataset_kwargs: {items: 80, seed: 1}
doc_to_text: "{{text}}\n\nQuestion: {{question}} Be brief.\nAnswer:"
