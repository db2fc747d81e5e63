# The architecture of Kimi Linear 48B-A3B (arXiv 2510.26692). The training settings are kvlab's.
format_version: 1
attention: kimi-linear
vocab_size: 163840
context: 4096
num_layers: 27
width: 2304
num_heads: 32
head_dim: 128
mlp: swiglu
mlp_width: 9216
norm_epsilon: 1.0e-5
tie_embeddings: false
mla: {latent: 512, rope_dim: 64}
moe:
  num_experts: 256
  top_k: 8
  width: 1024
  dense_layers: [0]
  router: sigmoid
  scale: 2.446
  shared_width: 1024
  balance_weight: 0.001
data: {tokenizer: openai-community/gpt2}
train:
  steps: 100000
  batch_size: 1024
  microbatch_size: 2
  remat: true
  optimizer: muon
  learning_rate: 0.001
  warmup_steps: 2000
  val_every: 1000
  checkpoint_every: 1000
