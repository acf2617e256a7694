"""Score and mask functions: from Python to the fields of a problem, in any array library."""
