site_name: masterflow
strict: true
exclude_docs: example.py
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Home: index.md
  - tutorial.md
  - Using it:
      - models.md
      - inputs.md
      - propagators.md
      - moments.md
      - overlaps.md
      - splitting.md
      - series.md
      - lattice.md
      - grids.md
      - analysis.md
      - spectral.md
      - results.md
      - uncertainty.md
      - diagnostics.md
      - parallel.md
      - extending.md
  - studies.md
  - Background:
      - mathematics.md
      - oja.md
      - performance.md
      - architecture.md
  - api.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options:
              warn_missing_types: false
            filters: ["!^_", "!^(features|TYPE_CHECKING)$", "^__call__$"]
            force_inspection: true  # attrs writes the signatures at run time
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
