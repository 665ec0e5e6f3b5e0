"""Post-training quantization. `quantize_model.py` calls the rest, in this order:

    model.py, batches.py    the function, its parameters and its data, with masks.py for padding
    weights.py              which arrays are weights, and their axes
    choices.py, budget.py   the scheme of each, unless `_training/forward_pass.py` has a recipe's
    targets.py, journal.py  what a file can hold, and what an interrupted call has kept
    matrices.py             rounds a weight by its own values, or else
    fitting.py              gives each matrix and its inputs' statistics to a method: gptq.py,
                            importance.py or the user's (methods.py), after rotations.py
    layerwise.py            runs the model for that, a product at a time: inputs.py shows the
                            inputs, and moments.py adds them up
    ranges.py               finds static ranges
    float_layers.py         puts back the layers of a stack that are to stay floats

`trees.py` has `quantize_tree`, which needs no model.
"""
