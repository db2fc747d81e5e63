# Layers, heads and ranks are the LRKV paper's. The width and the sizes of GQA and MLA are kvlab's.
format_version: 1
preset: lrkv-128m
num_layers: 32
width: 4096
num_heads: 32
mlp_width: 16384
gqa: {num_kv_heads: 8}
mla: {latent: 512}
lrkv: {key_rank: 54, value_rank: 54}
train: {microbatch_size: 1}
