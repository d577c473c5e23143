site_name: jbs
site_description: Sparse attention, sparse matrices, graphs and embedding bags for JAX
use_directory_urls: false # so that the pages also open from disk
hooks: [tools/manual_links.py]
watch: [README.md, jbs]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.sections]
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

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [dataclasses, tools/manual_docstrings.py] # The first needs the fields that the second removes.
            filters: [] # The extension chooses the members.
            group_by_category: false
            heading_level: 3
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Getting started:
      - notebooks.md
      - from-flex-attention.md
      - from-blksprs.md
  - Train a transformer:
      - training.md
      - attention.md
      - gallery.md
      - flax.md
      - selected.md
      - experts.md
      - output-layer.md
      - logits.md
      - sharding.md
  - Serve a transformer:
      - serving.md
  - Sparsify weights:
      - sparse-weights.md
      - layouts.md
      - operations.md
      - files.md
      - pictures.md
  - Build a recommender:
      - embedding.md
      - requests.md
      - mx4.md
  - Graphs and solvers:
      - graphs.md
      - scipy.md
  - Speed:
      - tuning.md
      - backends.md
      - performance.md
  - API reference:
      - api/index.md
      - api/layouts.md
      - api/operations.md
      - api/attention.md
      - api/logits.md
      - api/embedding.md
      - api/mx4.md
      - api/flax.md
      - api/utilities.md
  - Project:
      - CHANGELOG.md
      - compatibility.md
  - Internals:
      - internals/index.md
      - internals/attention.md
      - internals/paged.md
      - internals/selected.md
      - internals/functions.md
      - internals/fused-gemms.md
      - internals/sharding.md
      - internals/kernels.md
      - internals/hopper.md
      - internals/development.md
