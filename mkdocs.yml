site_name: bayesmodels
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions: [pymdownx.superfences, pymdownx.highlight, tables]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
            docstring_options: {warnings: false}
nav:
  - index.md
  - Manual:
      - methods.md
      - evidence.md
      - plots.md
      - studies.md
      - groups.md
      - files.md
      - models.md
      - dcm.md
      - dcm-and-spm.md
      - reduction.md
      - coming-from.md
      - architecture.md
  - Course:
      - tutorials/01_bayes_rule.md
      - tutorials/02_two_manufacturers.md
      - tutorials/03_sampling.md
      - tutorials/04_variational_bayes.md
      - tutorials/05_message_passing.md
      - tutorials/06_evidence.md
      - tutorials/07_group_study.md
      - tutorials/08_images.md
      - tutorials/09_dcm.md
      - tutorials/10_predictive_coding.md
  - Benchmarks:
      - benchmarks/evidence.md
      - benchmarks/speed.md
      - benchmarks/groups.md
      - benchmarks/models.md
      - benchmarks/dcm.md
  - reference.md
