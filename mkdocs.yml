# scripts/docs builds this site. It needs no server, and loads nothing from other hosts.
site_name: AnchorDLM
site_description: Steer frozen diffusion language models with learned anchors
strict: true
use_directory_urls: false
dev_addr: 127.0.0.1:8000
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

extra_css: [reference/style.css]

markdown_extensions:
  - admonition
  - attr_list
  - def_list
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

hooks: [scripts/docs_links.py, scripts/docs_reference.py]
watch: [README.md, CHANGELOG.md]

plugins:
  # Opened from a file, the theme's search would need a script from another host. `scripts/docs serve` turns it on.
  - search: {enabled: !ENV [DOCS_SEARCH, false]}
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false, returns_named_value: false, warn_missing_types: false}
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

not_in_nav: project/readme.md
nav:
  - Home: index.md
  - tutorial.md
  - concepts.md
  - How-to:
      - tasks.md
      - rewards.md
      - training.md
      - evaluating.md
      - using.md
      - revising.md
      - backbones.md
      - finetuning.md
      - compare.md
      - scale.md
      - extending.md
      - sandbox.md
  - results.md
  - speed.md
  - architecture.md
  - Reference:
      - reference/commands.md
      - reference/recipes.md
      - reference/recipe_keys.md
      - reference/envs.md
      - reference/rewards.md
      - reference/arms.md
      - reference/policies.md
      - reference/families.md
      - reference/results.md
      - reference/python.md
  - Changelog: project/changelog.md
