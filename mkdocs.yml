site_name: snn_rhythm
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
nav:
  - index.md
  - Tutorials:
      - tutorials/1_hearing_time.ipynb
      - tutorials/2_snntorch.ipynb
      - tutorials/3_norse.ipynb
      - tutorials/4_long_sequences.ipynb
      - tutorials/5_dvs_gestures.ipynb
      - tutorials/6_own_neuron.ipynb
      - tutorials/7_recordings_to_onnx.ipynb
      - tutorials/8_log_to_onnx.ipynb
  - Library: [gating.md, compile.md, engines.md, cuda.md, neurons.md, export.md, analysis.md]
  - Recipes: [own_data.md, tables.md, training.md, tasks.md, audio.md, tuning.md, reproduce.md]
  - Reference: [api.md, commands.md, operations.md]
  - Measurements: [results.md, benchmarks.md]
  - Help: [troubleshooting.md, contributing.md, architecture.md]
exclude_docs: generate.py
markdown_extensions: [pymdownx.superfences, pymdownx.highlight]
plugins:
  - search
  - mkdocs-jupyter:
      include: ["*.ipynb"]
      execute: true
      allow_errors: false
      include_source: true
      cache: false
  - mkdocstrings:
      handlers:
        python:
          paths: [., recipes]
          options:
            show_root_heading: true
            show_source: false
            heading_level: 3
            members_order: source
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
