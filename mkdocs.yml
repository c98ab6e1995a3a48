site_name: fedext
site_description: Flower strategies and a virtual clock for federated learning on slow, unequal and unreliable devices
site_dir: build/site
strict: true
use_directory_urls: false  # so that the site also opens from the disk
exclude_docs: |
  *.py
  __pycache__
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
hooks: [docs/hooks.py]

theme:
  name: material
  font: false  # the site fetches nothing
  features: [navigation.sections, navigation.tabs, navigation.footer, content.code.copy, search.highlight]
extra_css: [manual.css]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: ["docs/hooks.py:DocstringLinks"]
            docstring_style: numpy
            docstring_section_style: list
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
