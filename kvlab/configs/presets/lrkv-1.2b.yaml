# Layers, heads and ranks are the LRKV paper's. The width and the sizes of GQA and MLA are kvlab's.
format_version: 1
preset: lrkv-128m
num_layers: 24
width: 2048
num_heads: 12
mlp_width: 8192
gqa: {num_kv_heads: 6}
mla: {latent: 256}
lrkv: {key_rank: 51, value_rank: 51}
train: {microbatch_size: 2}
