# `make docs` links the repository's folders into build/manual, so that a relative link leads to the
# same file on the site as in the repository.
site_name: keras_opt
docs_dir: ../build/manual
site_dir: ../build/site
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: |
  __pycache__/
  mkdocs.yml
  requirements.txt
  docstrings.py
  docs.mk

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options:
            extensions: [docstrings.py]
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            docstring_section_style: list
            heading_level: 4
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Overview: README.md
  - Start: docs/start.md
  - The drop-in: docs/drop-in.md
  - Install: docs/install.md
  - Notebooks: notebooks/README.md
  - Jobs:
      - docs/choosing.md
      - docs/recipes.md
      - docs/keras-hub.md
      - docs/tables.md
      - docs/saving.md
      - docs/devices.md
      - docs/gpu.md
      - docs/writing-a-rule.md
      - docs/migrating.md
      - docs/troubleshooting.md
  - Facts:
      - docs/reference.md
      - docs/performance.md
      - docs/file-format.md
      - CHANGELOG.md
  - For contributors:
      - docs/architecture.md
      - docs/cuda.md
      - CONTRIBUTING.md
