# Modules that stay unquantised. A conversion uses the patterns that match something in its checkpoint, and always the
# output head's. Keep each `$`: without it, a router's pattern also matches gate_proj.
output head: ['re:.*lm_head$']
embeddings: ['re:.*embed.*']
routers: ['re:.*\.gate$', 're:.*router.*', 're:.*shared_expert_gate$']
towers: ['re:.*vision.*', 're:.*visual.*', 're:.*audio.*', 're:.*projector.*']
linear attention: ['re:.*linear_attn.*', 're:.*mixer\.in_proj$', 're:.*mixer\.out_proj$', 're:.*conv1d$']
sparse attention's indexer: ['re:.*indexer.*']
draft layers: ['re:.*mtp\..*']
