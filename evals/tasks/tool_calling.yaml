task: tool_calling
custom_dataset: !function tool_use.requests
dataset_kwargs: {items: 200, seed: 1}
output_type: generate_until
test_split: test
doc_to_text: question
doc_to_target: "{{tool}} {{arguments}}."
process_results: !function tool_use.calls_rightly
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
metadata: {version: 1}
generation_kwargs:
  until: []
  do_sample: false
  max_gen_toks: 256
  tools:
    - type: function
      function:
        name: get_weather
        description: Gives the current temperature in a city.
        parameters:
          type: object
          required: [city, unit]
          properties:
            city: {type: string, description: The city's name alone.}
            unit: {type: string, enum: [celsius, fahrenheit], description: The scale.}
    - type: function
      function:
        name: convert_currency
        description: Converts money at today's rate.
        parameters:
          type: object
          required: [amount, source, target]
          properties:
            amount: {type: number, description: How much to convert.}
            source: {type: string, description: The code of the currency that is given.}
            target: {type: string, description: The code of the currency that is wanted.}
    - type: function
      function:
        name: set_timer
        description: Starts a timer.
        parameters:
          type: object
          required: [minutes]
          properties:
            minutes: {type: integer, description: Its length.}
    - type: function
      function:
        name: track_order
        description: Tells where an order is.
        parameters:
          type: object
          required: [order_id]
          properties:
            order_id: {type: string, description: The order's id.}
    - type: function
      function:
        name: ship_order
        description: Sends an order on its way.
        parameters:
          type: object
          required: [order_id, express]
          properties:
            order_id: {type: string, description: The order's id.}
            express: {type: boolean, description: Whether to use express post.}
