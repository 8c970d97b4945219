"""What the solvers' rules and their routines agree on."""

# The most columns of a panel that a routine factors, and the most rows of a triangle that it solves with.
MOST_WIDTH = 64
# A panel's columns are contiguous, and padded to a multiple of this many rows, so that no vector needs a mask.
PADDED_ROWS = 8
# Matrices of fewer rows are not padded, and are factored an element at a time.
LEAST_VECTOR_ROWS = 7
# MKL multiplies a column of L by its pivot's reciprocal, except the last in a matrix of at most this many rows.
DIVIDING_ROWS = 4
# The right-hand sides, or the columns to swap rows in, that make one piece of work.
PIECE_COLUMNS = 32
