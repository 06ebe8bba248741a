"""Records a rule's formula as a program, by calling it with placeholders."""

from keras_opt._trace.row_trace import Sweep
from keras_opt._trace.slots import RowSlot, Slot
from keras_opt._trace.tracer import SlotValues, StepInfo
from keras_opt._trace.values import Value

__all__ = ["RowSlot", "Slot", "SlotValues", "StepInfo", "Sweep", "Value"]
