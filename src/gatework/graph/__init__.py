"""A cell as an expression graph: tracing, derivatives, stages, the interpreter and JSON."""
