# The tiny model with eight experts to a layer, of which a token uses two.
format_version: 1
preset: tiny
match_params: false
mlp: swiglu
moe: {num_experts: 8, top_k: 2, width: 96}
