site_name: tf_crossdev
theme: readthedocs
nav:
  - Tutorial: index.md
  - strategy.md
  - keras.md
  - tf_keras.md
  - saving.md
  - tables.md
  - verify.md
  - migrating.md
  - launching.md
  - cluster.md
  - failures.md
  - ops.md
  - kvstore.md
  - performance.md
  - api.md
  - architecture.md
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            allow_inspection: false
            show_source: false
            heading_level: 3
