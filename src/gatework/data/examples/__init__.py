"""Examples to classify: series or texts, each with a label, from files, tables and arrays."""
