# A byte-level model that trains in seconds on a CPU.
format_version: 1
vocab_size: 257
context: 64
num_layers: 4
width: 128
num_heads: 4
head_dim: 32
mlp_width: 256
match_params: true
gqa: {num_kv_heads: 2}
mla: {latent: 32, rope_dim: 16}
lrkv: {key_rank: 8, value_rank: 8}
train:
  steps: 120
  batch_size: 16
  optimizer: muon
  muon_learning_rate: 0.04
  learning_rate: 0.01
  warmup_steps: 10
  decay: linear
  val_every: 30
  val_tokens: 32768
