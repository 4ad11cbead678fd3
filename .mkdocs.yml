site_name: pyro_amortize
theme: readthedocs
nav:
  - Tutorial: index.md
  - Jobs:
      - One data set: one-data-set.md
      - From the prior to predictions: analysis.md
      - Large models: large-models.md
      - Many data sets: many-datasets.md
      - Multilevel models: multilevel.md
      - Simulators: simulators.md
      - Checking an answer: verdicts.md
      - After a failure: failures.md
      - Diagnostics: diagnostics.md
      - Saving and scaling: scaling.md
  - Guides:
      - Training a guide: training.md
      - Choosing a guide: choosing-a-guide.md
      - Supported models: models.md
      - Data shapes: data-shapes.md
      - Guidance and composition: guidance-and-composition.md
  - Reference:
      - How it works: how-it-works.md
      - API: api.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
      - Changelog: changelog.md
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            docstring_options:
              warn_unknown_params: false
              warn_missing_types: false
