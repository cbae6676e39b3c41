site_name: tf_crossdev
theme: readthedocs
nav:
  - Tutorial: index.md
  - scripts.md
  - loops.md
  - migrating.md
  - verify.md
  - launching.md
  - operating.md
  - input.md
  - keras.md
  - strategy.md
  - saving.md
  - tables.md
  - tf_keras.md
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
exclude_docs: "*.py"
