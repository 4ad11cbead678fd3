site_name: pyro_amortize
theme: readthedocs
nav:
  - Coming from NUTS: index.md
  - Reading verdicts: verdicts.md
  - Many data sets: many-datasets.md
  - Choosing a guide: choosing-a-guide.md
  - Supported models: models.md
  - Data shapes: data-shapes.md
  - Simulators: simulators.md
  - Diagnostics: diagnostics.md
  - Guidance and composition: guidance-and-composition.md
  - Saving and scaling: scaling.md
  - Benchmarks: benchmarks.md
  - API: api.md
  - Architecture: architecture.md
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
