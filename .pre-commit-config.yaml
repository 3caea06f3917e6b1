# The hooks use the tools in .venv, so envs/dev.txt is the only place that pins their versions.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: snakefmt
        name: snakefmt
        # It looks for shfmt on the PATH.
        entry: sh -c 'PATH="$PWD/.venv/bin:$PATH" exec snakefmt "$@"' sh
        language: system
        files: (^Snakefile|\.smk)$
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        types: [python]
        pass_filenames: false
