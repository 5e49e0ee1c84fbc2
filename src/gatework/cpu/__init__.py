"""The CPU back end: from a scheduled program to LLVM IR, to machine code, to a call on several threads."""
