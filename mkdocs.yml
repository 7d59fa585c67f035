site_name: leafwise
theme: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Tour: index.md
  - Guides:
      - Batches: batches.md
      - Buffers: buffer.md
      - DataLoader and other processes: loading.md
      - GPUs and other devices: gpu.md
      - Parameters: parameters.md
      - Packed trees: packed.md
      - Checkpoints and distributed training: files.md
      - Frameworks: frameworks.md
      - Coming from another library: migrating.md
  - Reference:
      - API: reference.md
      - Rules and limits: rules.md
      - File format: format.md
      - Speed: speed.md
      - Benchmark figures: figures.md
