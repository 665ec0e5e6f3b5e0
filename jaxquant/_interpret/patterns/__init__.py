"""Finds groups of equations before a jaxpr is evaluated, and hands each to one plan.

graph.py      a jaxpr with its small calls inlined, in which a group becomes one equation
terms.py      follows an array's axes back through transposes, reshapes and broadcasts
attention.py  recognizes attention
operands.py   turns a match and its arrays into the arguments of the fused attention
siblings.py   gathers the products that share an input, and runs them as one call
epilogue.py   folds what follows a convolution into it
matching.py   the handler that asks for all this, and the rule that runs a match
"""
