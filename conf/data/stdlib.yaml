# The source of the running Python's standard library. Needs no download.
source: stdlib
