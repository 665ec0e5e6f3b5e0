"""The public operations: they check arguments, settle shapes and define derivatives."""
