"""A wrapper acts around any Keras optimizer, ours or stock, or another wrapper.

In the formulas, `w` is a variable, or its master, after the inner optimizer's update. `u` is the
wrapper's count of updates, 1 at the first.
"""
