# The 128M model of the LRKV paper (O'Neill et al., arXiv 2601.11471).
# The paper gives its layers, heads, ranks, width, vocabulary, context, warm-up, Muon's rate, and
# the sizes of GQA and MLA. kvlab chose the tokenizer, tied embeddings, the batch size, AdamW's
# rate, match_params and MLA's 64 rotary channels. mla.rope_dim=0 caches the latent alone.
format_version: 1
vocab_size: 50304
context: 2048
num_layers: 12
width: 768
num_heads: 6
head_dim: 128
mlp_width: 3072
match_params: true
gqa: {num_kv_heads: 3}
mla: {latent: 128, rope_dim: 64}
lrkv: {key_rank: 46, value_rank: 46}
data: {tokenizer: openai-community/gpt2}
train:
  steps: 190000  # 100B tokens
  batch_size: 256
  microbatch_size: 8
  remat: true
  optimizer: muon
  muon_learning_rate: 0.02
  learning_rate: 0.003
  warmup_steps: 2000
  decay: cosine
  val_every: 1000
  checkpoint_every: 1000
