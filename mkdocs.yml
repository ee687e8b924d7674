site_name: batchspec
site_description: How tokenized data becomes LLM training batches
use_directory_urls: false

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Dark mode }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Light mode }

nav:
  - Start:
      - Home: index.md
      - concepts.md
      - comparison.md
      - guides/choosing.md
  - Guides:
      - guides/chats.md
      - guides/reasoning.md
      - guides/preferences.md
      - guides/rl.md
      - guides/images.md
      - guides/mixing.md
      - guides/runs.md
      - guides/lightning.md
      - guides/torchtitan.md
      - guides/conformance.md
      - guides/from-trl.md
  - Topics:
      - guides/trainers.md
      - guides/loop.md
      - guides/packing.md
      - guides/collators.md
      - guides/attention.md
      - guides/sharing.md
      - guides/decomposition.md
      - guides/gpu.md
      - guides/scale.md
  - Contract:
      - contract/index.md
      - contract/rules.md
      - contract/packing.md
      - contract/truncation.md
      - contract/collation.md
      - contract/chats.md
      - contract/vision.md
      - contract/decomposition.md
      - contract/sampling.md
      - contract/mixing.md
      - contract/micro-batches.md
      - contract/sharing.md
      - contract/trees.md
  - Reference:
      - api.md
      - commands.md
      - reference/files.md
      - reference/stores.md
      - reference/packing-details.md
      - reference/audits.md
      - reference/adapters.md
      - trainer-settings.md
      - reference/chat-layouts.md
      - reference/model-limits.md
      - architectures.md
      - benchmarks.md
      - conformance-results.md
      - differences.md
      - changelog.md
      - compatibility.md
      - architecture.md

exclude_docs: building/
extra_css: [assets/site.css]
hooks: [docs/building/hooks.py]
watch: [spec, reference, fast]

validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [spec, reference, fast]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            members_order: source
            separate_signature: true
            show_signature_annotations: true
            signature_crossrefs: true
            line_length: 72
            docstring_section_style: list

markdown_extensions:
  - attr_list
  - tables
  - toc: { permalink: true, toc_depth: 3 }
  - pymdownx.highlight
  - pymdownx.superfences
