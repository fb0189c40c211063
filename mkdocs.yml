site_name: rankwise
site_dir: build/site
use_directory_urls: false  # so that the site also works from a folder
exclude_docs: "*.py"
hooks: [docs/site.py]
theme:
  name: readthedocs
  highlightjs: false  # it would come from the network

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            show_if_no_docstring: true
            show_signature_annotations: true
            separate_signature: true
            merge_init_into_class: true
            filters: ["!^_"]

nav:
  - index.md
  - Start: [tutorial.md, concepts.md, symptoms.md, install.md, commands.md]
  - Check the nodes: [doctor.md, bench.md]
  - Record: [record.md, watch.md, alerts.md, collectives.md, nsight.md, monitoring.md]
  - Diagnose: [analyze.md, findings.md, serving.md, ops.md, memory.md, what-if.md, timeline.md, reports.md, hang.md, logs.md, scale.md]
  - Fix: [kernels.md, comms.md, parallel.md, graph.md, checkpoint.md, embedding.md]
  - Keep it fixed: [diff.md, history.md, regressions.md, suites.md, dashboard.md]
  - Reference: [api.md, performance.md, formats.md, changelog.md]
  - Contribute: [architecture.md, contributing.md, gpu-check.md]
