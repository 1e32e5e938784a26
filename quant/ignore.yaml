# Modules that stay unquantised. A conversion uses the patterns that match something in its checkpoint, and always the
# output head's. Keep each `$`: without it, a router's pattern also matches gate_proj.
output head: ['re:.*lm_head$']
embeddings: ['re:.*embed.*']
routers: ['re:.*\.gate$', 're:.*router.*', 're:.*shared_expert_gate$']
towers: ['re:.*vision.*', 're:.*visual.*', 're:.*audio.*', 're:.*projector.*']
linear attention: ['re:.*linear_attn.*', 're:.*mixer\.in_proj$', 're:.*mixer\.out_proj$', 're:.*conv1d$']
sparse attention's indexer: ['re:.*indexer.*']
draft layers: ['re:.*mtp\..*']
# vLLM decodes with a 16-bit copy of it, so quantising it saves nothing, and gets that copy by running the layer, which
# under W4A4 changes its scale by some per cent.
MLA's up-projection: ['re:.*kv_b_proj$']
