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
  - Learning it:
      - tutorial.md
      - recipes.md
      - choosing.md
      - glossary.md
      - studies.md
  - Describing an algorithm:
      - models.md
      - complex.md
      - inputs.md
      - extending.md
  - Reading the answers:
      - results.md
      - quantiles.md
      - uncertainty.md
      - diagnostics.md
      - analysis.md
      - tuning.md
      - parallel.md
  - The methods:
      - propagators.md
      - averages.md
      - simulation.md
      - moments.md
      - equivalents.md
      - overlaps.md
      - splitting.md
      - series.md
      - flat.md
      - lattice.md
      - grids.md
  - Eigenvectors:
      - spectral.md
      - oja.md
  - Background:
      - mathematics.md
      - performance.md
      - architecture.md
  - api.md
  - changelog.md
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
