"""Small functions from facts to findings, one module a family."""
