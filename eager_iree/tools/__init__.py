"""Tools for seeing inside the compiler."""
