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
            extensions: [dataclasses, "docs/api.py:ForReaders"]
            docstring_style: numpy
            docstring_section_style: list
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - how-to/install.md
      - Tutorials: [tutorials/flower-app.md, tutorials/paper.md, tutorials/devices.md]
      - concepts.md
      - troubleshooting.md
  - How to:
      - With a Flower app: [how-to/choose-a-strategy.md, how-to/adapt-an-app.md, how-to/train-with-pytorch.md]
      - For research:
          [how-to/run-a-study.md, how-to/simulate.md, how-to/write-a-strategy.md, how-to/log-metrics.md, how-to/cite.md]
      - With your own problem:
          [how-to/use-your-data.md, how-to/describe-devices.md, how-to/fine-tune.md, how-to/use-the-model.md]
      - On real devices: [how-to/deploy.md, how-to/operate.md, how-to/send-less.md, how-to/protect.md]
      - With earlier runs: [how-to/resume.md, how-to/upgrade.md]
  - Strategies:
      - reference/strategies.md
      - Asynchronous:
          - algorithms/fedbuff.md
          - algorithms/fedasync.md
          - algorithms/compass.md
          - algorithms/timelyfl.md
          - algorithms/asypfl.md
          - algorithms/ca2fl.md
          - algorithms/fadas.md
          - algorithms/delayed-nesterov.md
      - In rounds:
          - algorithms/fedopt.md
          - algorithms/adaptive-fedprox.md
          - algorithms/fedadm.md
          - algorithms/fednova.md
          - algorithms/scaffold.md
      - Parts: [algorithms/oort.md, algorithms/robust.md, algorithms/privacy.md, reference/strategy-parts.md]
  - Reference:
      - The command line:
          - reference/commands.md
          - reference/options.md
          - reference/tuning.md
          - reference/metrics.md
          - reference/comparing-an-app.md
      - The Python API:
          - reference/simulation.md
          - reference/studies.md
          - reference/clients.md
          - reference/flower-apps.md
          - reference/fleets.md
          - reference/predictions.md
      - Data and models: [reference/data.md, reference/tables.md, reference/pretrained.md]
      - Formats:
          - reference/experiment-files.md
          - reference/run-folder.md
          - reference/checkpoints.md
          - reference/report.md
          - reference/message-keys.md
          - reference/compression.md
      - Real devices: [reference/deployment.md, reference/warm-node.md, reference/monitoring.md]
  - About: [results.md, performance.md, tested.md, architecture.md]
