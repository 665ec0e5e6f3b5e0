"""Evaluates a function whose weights are tracked, and gives each product to a handler.

    call.py         traces a function, and gives its results back in the caller's terms
    interpreter.py  the loop, the table of rules, and what a handler is
    tracked.py      the value that stands for a weight meanwhile
    rules/          what each primitive does with such a value
    fused.py        the handler that runs packed weights on their kernels
    flow.py         reads a jaxpr without evaluating it, to tell which arguments are weights
    stages.py       cuts a jaxpr at its callbacks, to run it a piece at a time

The handlers that calibrate and train live in `_ptq` and `_training`.
"""
