"""The one link between an optimizer of ours and its model: code around the model's own methods.

For a model with other optimizers and no tables, each of them only calls Keras's method.
"""

from keras_opt._keras.link import wrap
from keras_opt._link import saving, state_tree, training

wrap("compile", training.compile, where_defined=True)
wrap("fit", training.fit)
wrap("train_on_batch", training.train_on_batch)
wrap("evaluate", training.infer)
wrap("predict", training.infer)
wrap("test_on_batch", training.infer_on_batch)
wrap("predict_on_batch", training.infer_on_batch)
wrap("get_compile_config", saving.get_compile_config)
wrap("compile_from_config", saving.compile_from_config)
wrap("save_weights", saving.save_weights)
wrap("load_weights", saving.load_weights)
wrap("get_state_tree", state_tree.get_state_tree)
wrap("set_state_tree", state_tree.set_state_tree)
