"""The optimizer classes: a thin Keras shell, and the bases of rules and wrappers."""

from keras_opt._arguments.declarations import argument, keyword_only
from keras_opt._optimizer.configurable import saved_as
from keras_opt._optimizer.row_rule import RowRule
from keras_opt._optimizer.rule import Rule
from keras_opt._optimizer.wrapper import Wrapper
from keras_opt._types import LearningRate

__all__ = ["LearningRate", "RowRule", "Rule", "Wrapper", "argument", "keyword_only", "saved_as"]
