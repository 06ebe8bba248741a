"""Makes a rule of a formula, from the public names alone."""

import keras_opt as ko


def rule_of(formula, slots=(), **arguments):
    class Custom(ko.Rule):
        def slots(self, shape):
            return dict(slots)

        def update(self, w, g, s, h):
            return formula(w, g, s, h)

    return Custom(0.25, **arguments)
