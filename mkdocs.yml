site_name: orcast
site_description: Live forecasts of when operating rooms will finish
use_directory_urls: false

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            heading_level: 3
            show_source: false
            separate_signature: true

markdown_extensions:
  - attr_list
  - mkdocs-click
  - pymdownx.superfences
  - toc:
      permalink: true

nav:
  - Home: index.md
  - quickstart.md
  - Control room:
      - guides/board.md
      - guides/moves.md
      - guides/recovery.md
      - guides/staff.md
  - Scheduler:
      - guides/planning.md
      - guides/estimates.md
      - guides/procedure-codes.md
  - Director:
      - guides/adoption.md
      - guides/review.md
      - guides/capacity.md
      - guides/import.md
  - Analyst:
      - guides/python.md
      - guides/evaluation.md
      - guides/retraining.md
      - guides/sample-data.md
      - guides/notes.md
  - Bot developer:
      - guides/bots.md
  - Operator:
      - guides/serve.md
      - guides/deployment.md
      - guides/operations.md
      - guides/hl7-listener.md
      - guides/kafka-security.md
      - guides/authentication.md
      - guides/notifications.md
      - guides/archive.md
  - Reference:
      - reference/cli.md
      - reference/python.md
      - reference/http.md
      - reference/settings.md
      - reference/environment.md
      - reference/records.md
      - reference/alerts.md
      - reference/streams.md
      - reference/tables.md
      - reference/hl7.md
      - reference/report.md
      - reference/metrics.md
      - reference/glossary.md
  - Concepts:
      - concepts/architecture.md
      - concepts/preop-model.md
      - concepts/model.md
      - concepts/room-forecasts.md
      - concepts/optimization.md
      - concepts/relief.md
      - concepts/worker.md
  - Measurements:
      - benchmarks/accuracy.md
      - benchmarks/preop.md
      - benchmarks/rooms.md
      - benchmarks/advice.md
      - benchmarks/relief.md
      - benchmarks/speed.md
  - development.md
