# The experiment of the DynTS paper (arXiv 2601.18383), for `kvlab eval reasoning --config`.
# It has run only on a tiny model of the same family. The paper sets a budget, a window and a share
# for each data set; this sweeps both of its budgets, with DynTS's window at a third of each.
format_version: 1
model: deepseek-ai/DeepSeek-R1-Distill-Qwen-7B
predictor: runs/r1-predictor
data:
  - data/aime24.jsonl
  - data/aime25.jsonl
  - data/amc23.jsonl
  - data/gaokao2023en.jsonl
  - data/gpqa_diamond.csv
  - data/math500.jsonl
policy: [full, streaming, h2o, snapkv, rkv, dynts]
budget: [3000, 5000]
keep_share: 0.4
max_new_tokens: 16384
temperature: 0.6
top_p: 0.95
top_k: 20
samples: 4
out: runs/dynts-paper
