"""Finding, checking and reading the files of a model."""
