site_name: kvlab
site_description: A JAX/Flax research library for language models that decode in less memory.
use_directory_urls: false  # so that the built site also opens from a disk
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

# The hook adds index.md, changelog.md and contributing.md from the repository's root, and
# reference/commands.md from the commands' help.
hooks: [docs/_hooks/pages.py]
exclude_docs: /_hooks/
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, kvlab]

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Choosing a method: choosing.md
  - How to:
      - Run a model:
          - pretrained.md
          - inference.md
          - serving.md
      - Shrink its cache:
          - quantisation.md
          - retention.md
          - learned-retention.md
          - dynts.md
          - two-caches.md
          - compression.md
      - Shrink its weights:
          - weights.md
          - experts.md
      - Measure the cost:
          - frontier.md
          - evaluation.md
          - problems.md
      - Train a model:
          - attention.md
          - presets.md
          - training.md
          - files.md
      - Use accelerators:
          - kernels.md
          - pods.md
  - Results:
      - Overview: results/README.md
      - The frontier: results/frontier.md
      - A quantised cache: results/quantisation.md
      - Eviction: results/retention.md
      - DynTS: results/dynts.md
      - Two caches: results/two-caches.md
      - Compression: results/compression.md
      - Attention variants: results/attention.md
      - Quantised weights: results/weights.md
      - Expert offloading: results/experts.md
      - Pretrained models: results/pretrained.md
      - Speed and memory: results/speed.md
  - Reference:
      - Overview: reference/README.md
      - Commands: reference/commands.md
      - reference/models.md
      - reference/decoding.md
      - reference/policies.md
      - reference/evaluation.md
      - reference/training.md
      - reference/config.md
      - reference/results.md
      - reference/extending.md
      - reference/kernels.md
  - Architecture: architecture.md
  - Changelog: changelog.md
  - Contributing: contributing.md

theme:
  name: material
  font: false
  features: [navigation.tabs, navigation.sections, navigation.footer, content.code.copy]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as on GitHub

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/_hooks/docstrings.py]
            members: false  # what a page shows is public, so it names each member
            members_order: source
            line_length: 80
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
