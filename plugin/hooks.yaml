# The tools and versions with which the plugin's repository checks Python files. Its
# source archive has their settings, but no pre-commit config.
repos:
  - repo: ruff
    rev: "0.14.0"
    hooks: [{ id: ruff-check }, { id: ruff-format }]
  - repo: typos
    rev: "1.43.5"
    hooks: [{ id: typos }]
