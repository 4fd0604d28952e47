"""Written here rather than read from the package's metadata, so that creche also runs from a bare checkout."""

VERSION = "0.1.0"
