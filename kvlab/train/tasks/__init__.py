"""The training tasks: language models, LRKV's ranks, and the DynTS and route predictors."""
