"""A folder that tests and times eager_iree on a GPU machine without a network or the compilers. See docs/kit.md."""
