"""A module per verb, named after it. A trailing underscore is dropped, as in `import_`.

Its docstring is its help. It has `add_arguments(parser)` and `run(call) -> exit status`, and
imports what is heavy inside `run`, so that `--help` stays quick.
"""
