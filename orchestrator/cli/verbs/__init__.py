"""A module per verb, named after it. A trailing underscore is dropped, as in `import_`.

Its docstring is its help. It has `run(call) -> exit status` and, if it takes flags,
`add_arguments(parser)`. It imports what is heavy inside `run`, so that `--help` stays quick.
"""
