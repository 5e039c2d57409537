site_name: functional_optim
site_description: PyTorch's optimizers and gradient life cycle for JAX
strict: true
use_directory_urls: false # so that the site also works from files
hooks: [docs/.site/repository_files.py]
watch: [functional_optim, README.md, CHANGELOG.md, CONTRIBUTING.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # the site loads nothing from elsewhere
  features: [navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 4 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/.site/signature_from_new.py]
            allow_inspection: false # the source is parsed, so the build needs no JAX
            # The last two are for JAX and for `interop`.
            filters: ["!^_", "!^tree_(un)?flatten", "!^packing$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Getting started:
      - Overview: index.md
      - installing.md
      - Walk-through: walk-through.md
      - Errors and questions: faq.md
      - changelog.md
  - Writing a training loop:
      - optimizers.md
      - gradients.md
      - fo.grad: branches.md
      - schedulers.md
      - loops.md
      - stacks.md
      - frameworks.md
      - averaging.md
      - lbfgs.md
      - privacy.md
  - Coming from PyTorch:
      - porting.md
      - Moving a run: interop.md
      - Layouts: layouts.md
      - Testing a port: testing.md
      - parity.md
  - Saving time and memory:
      - performance.md
      - memory.md
      - mixed-precision.md
      - distributed.md
  - API reference:
      - reference/index.md
      - reference/optimizers.md
      - reference/gradients.md
      - reference/schedulers.md
      - reference/training.md
      - reference/flax.md
      - reference/interop.md
      - reference/testing.md
      - reference/privacy.md
  - Working on the project:
      - contributing.md
      - architecture.md
