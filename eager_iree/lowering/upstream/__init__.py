"""The upstream lowering: each ATen op as itself, through torch-mlir's importer and lowerings."""
